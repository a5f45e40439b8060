#include "runtime/program.h"

#include <algorithm>
#include <cstring>

#include "runtime/scalar_math.h"

namespace echoic {
namespace {

constexpr int kMaxSlot = 1 << 30;
constexpr int kMaxKinds = 4096;

void check_norm(const Norm& norm, int width) {
  require(norm.weights.empty() || norm.weights.size() == size_t(width),
          "a norm does not match its input");
}

void fill_rotation(const Rope& rope, int position, float* to) {
  const size_t half = rope.frequencies.size();
  for (size_t pair = 0; pair < half; ++pair) {
    double sine, cosine;
    exact_sincos(position * rope.frequencies[pair], sine, cosine);
    to[pair] = cosine * rope.amplitude;
    to[half + pair] = sine * rope.amplitude;
  }
}

void check_table(const PageTable& table, const Span& span, const KindBatch& kind,
                 const Pages& pages) {
  for (const int page : table.pages)
    require(page >= 0 && page < pages.count, "a page is out of range");
  require(table.gap_start >= 0 && table.gap_start < kMaxSlot && table.gap_blocks >= 0 &&
              table.gap_blocks < kMaxSlot,
          "a page table's gap is out of range");
  const int64_t gap_begin = int64_t{table.gap_start} * pages.block;
  const int64_t gap_end = gap_begin + int64_t{table.gap_blocks} * pages.block;
  const int64_t end =
      int64_t(table.pages.size() / kind.pages_per_block + table.gap_blocks) * pages.block;
  require(span.first_slot + span.rows <= end, "a page table is too short");
  for (int offset = 0; offset < span.rows; ++offset) {
    const Keys& keys = kind.keys[span.first_row + offset];
    const int slot = span.first_slot + offset;
    require(0 <= keys.lead_end && keys.lead_end <= keys.begin && keys.begin <= keys.end &&
                keys.end <= slot + 1 && keys.lead_position >= 0,
            "a key range is out of order");
    require(table.gap_blocks == 0 || (keys.lead_end <= gap_begin && keys.begin >= gap_end),
            "a key range lies in a page table's gap");
  }
}

}  // namespace

const Program::Tensor& Program::use(int tensor) {
  require(tensor >= 0 && tensor < int(tensors_.size()), "unknown tensor");
  tensors_[tensor].last_use = ops_.size();
  return tensors_[tensor];
}

void Program::use_residual(int residual, int width, bool outputs_only) {
  if (residual == kNone) return;
  const Tensor& added = use(residual);
  require(added.width == width && added.outputs_only == outputs_only,
          "the residual does not match the output");
}

int Program::record(int width, bool outputs_only, Op op) {
  require(result_ == kNone, "the recording has ended");
  tensors_.push_back({width, outputs_only, int(ops_.size())});
  ops_.push_back(std::move(op));
  return tensors_.size() - 1;
}

int Program::embed(std::shared_ptr<Matrix> table, float scale) {
  require(!table->gated, "an embedding table cannot be gated");
  vocabulary_ = std::min(vocabulary_, table->outputs);
  return record(table->inputs, false, [this, table, scale](const Batch& batch, Rows out) {
    device_->set.matrix[table->format].embed(device_->work, *table, batch.tokens.data(), scale,
                                             out);
  });
}

int Program::norm(int in, Norm norm, int residual) {
  const Tensor x = use(in);
  check_norm(norm, x.width);
  use_residual(residual, x.width, x.outputs_only);
  return record(x.width, x.outputs_only, [this, in, norm, residual](const Batch&, Rows out) {
    device_->set.norm(device_->work, rows(in), norm, rows(residual), out);
  });
}

int Program::linear(int in, std::shared_ptr<Matrix> matrix, LinearOptions options, int residual) {
  const Tensor x = use(in);
  require(x.width == matrix->inputs, "a matrix does not match its input");
  check_norm(options.norm, x.width);
  use_residual(residual, matrix->outputs, x.outputs_only);
  const size_t number = matrices_.size();
  matrices_.push_back(matrix.get());
  return record(matrix->outputs, x.outputs_only,
                [this, in, matrix, options, residual, number](const Batch&, Rows out) {
                  const Matrix& next = *matrices_[(number + 1) % matrices_.size()];
                  device_->work.pool.expect(next.data, next.units * next.unit_bytes);
                  device_->set.matrix[matrix->format].linear(device_->work, rows(in), *matrix,
                                                             options, rows(residual), out);
                });
}

int Program::experts(int in, int router, ExpertOptions options, int residual) {
  const Tensor x = use(in), logits = use(router);
  require(residual != kNone, "experts need a residual");
  use_residual(residual, x.width, x.outputs_only);
  const size_t count = logits.width;
  require(logits.outputs_only == x.outputs_only && options.gate_and_up.size() == count &&
              options.down.size() == count,
          "the router does not match the experts");
  require(options.chosen > 0 && options.chosen <= logits.width,
          "the count of chosen experts is out of range");
  for (size_t expert = 0; expert < count; ++expert) {
    const Matrix *first = options.gate_and_up[expert].get(), *second = options.down[expert].get();
    require(first && second && first->inputs == x.width && first->outputs == second->inputs &&
                second->outputs == x.width,
            "an expert does not match its input");
  }
  return record(x.width, x.outputs_only,
                [this, in, router, options, residual](const Batch&, Rows out) {
                  device_->set.experts(device_->set, device_->work, rows(in), rows(router), options,
                                       rows(residual), out);
                });
}

int Program::rotation(Rope rope, int kind) {
  const int size = 2 * rope.frequencies.size();
  require(kind >= 0 && kind < kMaxKinds && rope.growth_period > 0, "a rotation is out of range");
  for (const double frequency : rope.frequencies) {
    require(frequency >= 0 && frequency <= 1e6, "a rotary frequency is out of range");
  }
  kind_layers_.resize(std::max<int>(kind_layers_.size(), kind + 1));
  return record(rotation_width(size), false,
                [this, rope, kind, size](const Batch& batch, Rows out) {
                  device_->work.pool.run(out.count, [&](int row, int) {
                    const Keys& keys = batch.kinds[kind].keys[row];
                    fill_rotation(rope, batch.positions[row], out[row]);
                    if (keys.lead_end > 0) fill_rotation(rope, keys.lead_position, out[row] + size);
                    const int periods = (batch.positions[row] + 1) / rope.growth_period;
                    out[row][2 * size] = 1 + rope.query_growth * exact_log(1.0 + periods);
                  });
                });
}

int Program::attention(int qkv, int rotation, AttentionOptions options,
                       std::shared_ptr<Pages> pages) {
  const Tensor x = use(qkv), turn = use(rotation);
  const int size = pages->head_size;
  require(!pages_ || pages_ == pages, "a program uses one pool");
  require(options.heads > 0 && options.heads <= 4096 && options.heads % pages->heads == 0,
          "the query heads are no multiple of the KV heads");
  require(!x.outputs_only && x.width == (options.heads + 2 * pages->heads) * size,
          "the attention input does not match the heads");
  require(!turn.outputs_only && turn.width == rotation_width(size),
          "the rotation does not match the heads");
  require(options.kind >= 0 && options.kind < int(kind_layers_.size()) && options.layer >= 0 &&
              options.layer < kMaxSlot,
          "the attention layer is out of range");
  check_norm(options.query_norm, size);
  check_norm(options.key_norm, size);
  pages_ = pages;
  kind_layers_[options.kind] = std::max(kind_layers_[options.kind], options.layer + 1);
  return record(options.heads * size, false,
                [this, qkv, rotation, options](const Batch& batch, Rows out) {
                  device_->set.attention[pages_->format](device_->work, rows(qkv), rows(rotation),
                                                         options, batch, *pages_, out);
                });
}

int Program::output_rows(int in) {
  const Tensor x = use(in);
  require(!x.outputs_only, "the output rows were already taken");
  return record(x.width, true, [this, in](const Batch& batch, Rows out) {
    for (int row = 0; row < out.count; ++row) {
      std::memcpy(out[row], rows(in)[batch.output_rows[row]], out.stride() * sizeof(float));
    }
  });
}

void Program::finish(int result) {
  require(result_ == kNone, "the recording has ended");
  require(use(result).outputs_only, "the result must be of the output rows");
  // A tensor takes the buffer of one that is no longer needed, which is likely still in cache.
  std::vector<int> occupants;
  for (int index = 0; index < int(tensors_.size()); ++index) {
    auto spot = std::find_if(occupants.begin(), occupants.end(),
                             [&](int other) { return tensors_[other].last_use < index; });
    if (spot == occupants.end()) spot = occupants.insert(spot, index);
    *spot = index;
    tensors_[index].buffer = spot - occupants.begin();
  }
  buffers_.resize(occupants.size());
  rows_.resize(tensors_.size());
  result_ = result;
}

int Program::result_width() const {
  require(result_ != kNone, "the recording has not ended");
  return tensors_[result_].width;
}

void Program::check(const Batch& batch) const {
  const int rows = batch.tokens.size();
  require(batch.positions.size() == size_t(rows), "the positions do not match the tokens");
  for (const int token : batch.tokens)
    require(token >= 0 && token < vocabulary_, "a token is out of range");
  for (const int position : batch.positions)
    require(position >= 0 && position < kMaxSlot, "a position is out of range");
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
  require(batch.kinds.size() == kind_layers_.size(), "the attention kinds do not match");
  for (size_t index = 0; index < batch.kinds.size(); ++index) {
    const KindBatch& kind = batch.kinds[index];
    require(kind.keys.size() == size_t(rows) && kind.tables.size() == batch.spans.size(),
            "the key ranges or page tables do not match the rows");
    if (kind_layers_[index] == 0) continue;
    require(kind.pages_per_block == ceil_div(kind_layers_[index], pages_->layers),
            "the pages of a block do not match the layers");
    for (size_t span = 0; span < batch.spans.size(); ++span) {
      check_table(kind.tables[span], batch.spans[span], kind, *pages_);
    }
  }
}

bool Program::run(const Batch& batch, Rows result) {
  require(result.width == result_width() && result.count == int(batch.output_rows.size()),
          "the result array does not match the batch");
  check(batch);
  const Device::Turn turn(*device_);
  std::vector<size_t> floats(buffers_.size());
  for (int index = 0; index < int(tensors_.size()); ++index) {
    const Tensor& tensor = tensors_[index];
    Rows& rows = rows_[index];
    rows = {nullptr, tensor.outputs_only ? result.count : int(batch.tokens.size()), tensor.width};
    if (index != result_)
      floats[tensor.buffer] = std::max(floats[tensor.buffer], rows.count * rows.stride());
  }
  for (int index = 0; index < int(ops_.size()); ++index) {
    if (cancelled_) return false;
    const int buffer = tensors_[index].buffer;
    rows_[index].data =
        index == result_ ? result.data : buffers_[buffer].reserve<float>(floats[buffer]);
    if (rows_[index].count > 0) ops_[index](batch, rows_[index]);
  }
  return true;
}

}  // namespace echoic
