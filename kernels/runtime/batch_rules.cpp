#include "runtime/batch_rules.h"

namespace echoic {
namespace {

void check_table(const PageTable& table, const Span& span, const KindBatch& kind,
                 const Pages& pages, bool written) {
  for (const int page : table.pages)
    require(page >= 0 && page < pages.count, "a page is out of range");
  require(table.gap_start >= 0 && table.gap_start < kMaxSlot && table.gap_blocks >= 0 &&
              table.gap_blocks < kMaxSlot,
          "a page table's gap is out of range");
  const int64_t gap_begin = int64_t{table.gap_start} * pages.block;
  const int64_t gap_end = gap_begin + int64_t{table.gap_blocks} * pages.block;
  const int64_t end =
      int64_t(table.pages.size() / kind.pages_per_block + table.gap_blocks) * pages.block;
  const int64_t filled = written ? span.first_slot + span.rows : std::min<int64_t>(end, kMaxSlot);
  require(filled <= end, "a page table is too short");
  for (int offset = 0; offset < span.rows; ++offset) {
    const Keys& keys = kind.keys[span.first_row + offset];

    require(0 <= keys.lead_end && keys.lead_end <= keys.begin && keys.begin <= keys.end &&
                keys.end <= filled && keys.lead_position >= 0,
            "a key range is out of order");
    require(table.gap_blocks == 0 || (keys.lead_end <= gap_begin && keys.begin >= gap_end),
            "a key range lies in a page table's gap");
  }
}

void check_state(const StateTable& table, const Span& span, const Pages& pool, size_t floats) {
  const auto check = [&](const std::vector<int>& pages) {
    require(pages.size() * pool.page_bytes >= floats * sizeof(float),
            "a state's table is too short");
    for (const int page : pages) require(page >= 0 && page < pool.count, "a page is out of range");
  };
  check(table.pages);
  int done = 1;
  for (const auto& [rows, pages] : table.saves) {
    require(rows >= done && rows <= span.rows, "a state's saves are out of order");
    check(pages), done = rows;
  }
}

}  // namespace

void BatchRules::check(const Batch& batch) const {
  const int rows = batch.tokens.size();
  require(batch.positions.size() == size_t(rows) || batch.positions.size() == size_t(rows) * kAxes,
          "the positions do not match the tokens");
  require(rows % token_multiple == 0, "the rows do not match those that are joined");
  const size_t features = feature_width ? rows : batch.feature_rows.size();
  require(size_t(batch.features.count) == features &&
              (features == 0 || (feature_width ? batch.features.width == feature_width
                                               : batch.features.width >= embedding_width)) &&
              (feature_width == 0 || batch.feature_rows.empty()),
          "the features do not match the batch");
  for (const int row : batch.feature_rows)
    require(row >= 0 && row < rows, "a feature row is out of range");
  for (const int token : batch.tokens)
    require(token >= 0 && token < vocabulary, "a token is out of range");
  for (const int position : batch.positions)
    require(position >= 0 && position < positions, "a position is out of range");
  for (const int row : batch.output_rows)
    require(row >= 0 && row < rows, "an output row is out of range");
  int covered = 0;
  for (const Span& span : batch.spans) {
    require(span.first_row == covered && span.rows > 0 && span.rows <= rows - covered &&
                span.first_slot >= 0 && span.first_slot < kMaxSlot,
            "a span is out of range");
    covered += span.rows;
  }
  require(covered == rows, "the spans do not cover the rows");
  require(batch.adapters.empty() || batch.adapters.size() == batch.spans.size(),
          "the adapters do not match the spans");
  require(batch.kinds.size() >= kinds.size(), "the attention kinds do not match");
  for (size_t index = 0; index < kinds.size(); ++index) {
    const KindBatch& kind = batch.kinds[index];
    require(kind.keys.size() == size_t(rows) && kind.tables.size() == batch.spans.size(),
            "the key ranges or page tables do not match the rows");
    if (kinds[index].layers == 0) continue;
    const Pages* pages = kinds[index].pages.get();
    require(kind.pages_per_block == ceil_div(kinds[index].layers, pages->layers),
            "the pages of a block do not match the layers");
    for (size_t span = 0; span < batch.spans.size(); ++span) {
      check_table(kind.tables[span], batch.spans[span], kind, *pages, kinds[index].written);
    }
  }
  if (state_pool) {
    require(batch.states.size() == batch.spans.size(), "the states do not match the spans");
    for (size_t span = 0; span < batch.spans.size(); ++span)
      check_state(batch.states[span], batch.spans[span], *state_pool, state_floats);
  }
  require(size_t(batch.probabilities.count) == batch.watches.size(),
          "the probabilities do not match the watches");
  for (const Watch& watch : batch.watches) {
    require(watched_kind >= 0 && watch.row >= 0 && watch.row < rows && watch.layer >= 0 &&
                watch.layer < kinds[watched_kind].layers && watch.head >= 0 &&
                watch.head < kinds[watched_kind].pages->heads,
            "a watch is out of range");
    const Keys& keys = batch.kinds[watched_kind].keys[watch.row];
    require(keys.begin == 0 && keys.end > 0 && keys.end <= batch.probabilities.width,
            "the probabilities do not match the keys");
  }
}

}  // namespace echoic
