#include "runtime/program.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/scalar_math.h"

namespace echoic {
namespace {

constexpr int kMaxKinds = 4096;

void check_norm(const Norm& norm, int width) {
  require(norm.weights.empty() || norm.weights.size() == size_t(width),
          "a norm does not match its input");
  require(norm.bias.empty() || norm.bias.size() == norm.weights.size(),
          "a norm's bias does not match it");
}

// `position(axis)` gives the row's positions.
template <class Position>
void fill_rotation(const Rope& rope, const Position& position, float* to) {
  const size_t half = rope.frequencies.size();
  for (size_t pair = 0; pair < half; ++pair) {
    double sine = 0, cosine = 1;
    if (const double frequency = rope.frequencies[pair])
      exact_sincos(position(rope.axes.empty() ? 0 : rope.axes[pair]) * frequency, sine, cosine);
    const double amplitude = rope.frequencies[pair] ? rope.amplitude : 1;
    to[pair] = cosine * amplitude;
    to[half + pair] = sine * amplitude;
  }
}

}  // namespace

Program::Tensor Program::use(int tensor) {
  require(tensor >= 0 && tensor < int(tensors_.size()), "unknown tensor");
  tensors_[tensor].last_use = ops_.size();
  return tensors_[tensor];
}

void Program::use_residual(int residual, int width, int tokens_per_row) {
  if (residual == kNone) return;
  const Tensor added = use(residual);
  require(added.width == width && added.tokens_per_row == tokens_per_row,
          "the residual does not match the output");
}

int Program::record(int width, int tokens_per_row, Op op, bool attends) {
  require(!ended_, "the recording has ended");
  tensors_.push_back({width, tokens_per_row, attends, int(ops_.size())});
  ops_.push_back(std::move(op));
  return tensors_.size() - 1;
}

int Program::features(int width) {
  require(width > 0 && width <= kMaxWidth && rules_.feature_width == 0,
          "the features are out of range");
  rules_.feature_width = width;
  return record(width, 1, [this](Rows out) {
    for (int row = 0; row < out.count; ++row)
      std::copy_n(batch_.features[first_row_ + row], out.width, out[row]);
  });
}

int Program::embed(std::shared_ptr<Matrix> table, float scale, bool takes_media) {
  require(!table->gated && table->order.empty(), "an embedding table cannot be gated or reordered");
  rules_.vocabulary = std::min(rules_.vocabulary, table->outputs);
  rules_.embedding_width = std::max(rules_.embedding_width, table->inputs * takes_media);
  return record(table->inputs, 1, [this, table, scale, takes_media](Rows out) {
    device_->set.matrix[table->format].embed(device_->work, *table,
                                             batch_.tokens.data() + first_row_, scale, out);
    if (takes_media) overlay(0, out);
  });
}

int Program::embed_positions(std::shared_ptr<Matrix> table, int offset) {
  require(!table->gated && offset >= 0 && offset < table->outputs, "the offset is out of range");
  rules_.positions = std::min(rules_.positions, table->outputs - offset);
  return record(table->inputs, 1, [this, table, offset](Rows out) {
    std::vector<int> rows(out.count);
    for (int row = 0; row < out.count; ++row)
      rows[row] = batch_.positions[first_row_ + row] + offset;
    device_->set.matrix[table->format].embed(device_->work, *table, rows.data(), 1, out);
  });
}

int Program::elementwise(int in, ElementwiseOptions options, int multiplier, int residual) {
  const Tensor x = use(in);
  require(options.groups > 0 && x.width % options.groups == 0, "the groups do not match the row");
  check_norm(options.norm, x.width);
  const bool is_scalar = multiplier != kNone && use(multiplier).width == 1;
  use_residual(multiplier, is_scalar ? 1 : x.width, x.tokens_per_row);
  use_residual(residual, x.width, x.tokens_per_row);
  return record(x.width, x.tokens_per_row, [=](Rows out) {
    device_->set.elementwise(device_->work, slice(in), options, slice(multiplier), slice(residual),
                             out);
  });
}

int Program::linear(int in, std::shared_ptr<Matrix> matrix, LinearOptions options, int residual) {
  const Tensor x = use(in);
  require(x.width == matrix->inputs, "a matrix does not match its input");
  check_norm(options.norm, x.width);
  use_residual(residual, matrix->outputs, x.tokens_per_row);
  const size_t number = matrices_.size();
  matrices_.push_back(matrix.get());
  return record(matrix->outputs, x.tokens_per_row,
                [this, in, matrix, options, residual, number](Rows out) mutable {
                  options.adapted = adapt(in, *matrix, options.norm);
                  const Matrix& next = *matrices_[(number + 1) % matrices_.size()];
                  device_->work.pool.expect(next.data, next.units * next.unit_bytes);
                  const LinearJob job{slice(in), matrix.get(), slice(residual), out};
                  device_->set.matrix[matrix->format].linear(device_->work, &job, 1, options);
                });
}

const AdaptedRow* Program::adapt(int in, const Matrix& matrix, const Norm& norm) {
  if (token_adapters_.empty()) return nullptr;
  const int joined = tensors_[in].tokens_per_row;
  int rank = 0;
  adapted_.clear();
  for (int row = first_row_; row < first_row_ + row_count_; ++row) {
    const Adapter* own = token_adapters_[joined ? row * joined : batch_.output_rows[row]];
    adapted_.push_back({own ? own->find(matrix) : nullptr, nullptr});
    if (adapted_.back().change) rank = std::max(rank, adapted_.back().change->rank);
  }
  if (rank == 0) return nullptr;
  const size_t stride = round_up(rank, kLanes);
  float* shrunk = device_->work.routed.reserve<float>(row_count_ * stride);
  for (int row = 0; row < row_count_; ++row) adapted_[row].shrunk = shrunk + row * stride;
  device_->set.shrink(device_->work, slice(in), norm, adapted_);
  return adapted_.data();
}

int Program::experts(int in, int router, ExpertOptions options, int residual) {
  const Tensor x = use(in), logits = use(router);
  require(residual != kNone, "experts need a residual");
  use_residual(residual, x.width, x.tokens_per_row);
  const size_t count = logits.width;
  require(logits.tokens_per_row == x.tokens_per_row && options.gate_and_up.size() == count &&
              options.down.size() == count &&
              (options.choice_bias.empty() || options.choice_bias.size() == count) &&
              (options.expert_scales.empty() || options.expert_scales.size() == count),
          "the router does not match the experts");
  require(options.chosen > 0 && options.chosen <= logits.width,
          "the count of chosen experts is out of range");
  require(options.groups > 0 && count % options.groups == 0 && options.chosen_groups > 0 &&
              options.chosen_groups <= options.groups,
          "the groups do not match the experts");
  for (size_t expert = 0; expert < count; ++expert) {
    const Matrix *first = options.gate_and_up[expert].get(), *second = options.down[expert].get();
    require(first && second && first->inputs == x.width && first->outputs == second->inputs &&
                second->outputs == x.width,
            "an expert does not match its input");
  }
  return record(x.width, x.tokens_per_row, [this, in, router, options, residual](Rows out) {
    device_->set.experts(device_->set, device_->work, slice(in), slice(router), options,
                         slice(residual), out);
  });
}

int Program::rotation(Rope rope, int kind) {
  const int size = 2 * rope.frequencies.size();
  require(kind >= 0 && kind < kMaxKinds && rope.growth_period > 0 && rope.growth_offset >= 0 &&
              rope.growth_offset <= 1,
          "a rotation is out of range");
  for (const double frequency : rope.frequencies) {
    require(frequency >= 0 && frequency <= 1e6, "a rotary frequency is out of range");
  }
  require(rope.axes.empty() || rope.axes.size() == rope.frequencies.size(),
          "the axes do not match the frequencies");
  for (const int axis : rope.axes) require(axis >= 0 && axis < kAxes, "an axis is out of range");
  rules_.kinds.resize(std::max<int>(rules_.kinds.size(), kind + 1));
  const int own = record(rotation_width(size), 1, [this, rope, kind, size](Rows out) {
    const size_t axis_stride =
        batch_.positions.size() > batch_.tokens.size() ? batch_.tokens.size() : 0;
    device_->work.pool.run(out.count, [&](int row, int) {
      const Keys& keys = batch_.kinds[kind].keys[first_row_ + row];
      const int* positions = &batch_.positions[first_row_ + row];
      fill_rotation(rope, [&](int axis) { return positions[axis * axis_stride]; }, out[row]);
      if (keys.lead_end > 0)
        fill_rotation(rope, [&](int) { return keys.lead_position; }, out[row] + size);
      const int periods = (positions[0] + rope.growth_offset) / rope.growth_period;
      out[row][2 * size] = 1 + rope.query_growth * exact_log(1.0 + periods);
    });
  });
  for (const double frequency : rope.frequencies) tensors_[own].rotates |= frequency != 0;
  return own;
}

int Program::attention(int in, int rotation, AttentionOptions options, std::shared_ptr<Pages> pages,
                       bool watched) {
  const bool for_outputs = use(in).tokens_per_row == kOutputRows;
  if (for_outputs) in = spread_rows(in);
  const Tensor x = use(in), turn = use(rotation);
  const int size = pages->head_size;
  options.rotates = turn.rotates;
  const bool attends = options.heads > 0, writes = x.width != int64_t{options.heads} * size;
  require(options.heads >= 0 && options.heads <= 4096 && options.heads % pages->heads == 0,
          "the query heads are no multiple of the KV heads");
  require(x.tokens_per_row == 1 && x.width == (options.heads + 2 * pages->heads * writes) * size,
          "the attention input does not match the heads");
  require(turn.tokens_per_row == 1 && turn.width == rotation_width(size),
          "the rotation does not match the heads");
  require(options.kind >= 0 && options.kind < int(rules_.kinds.size()) && options.layer >= 0 &&
              options.layer < kMaxSlot,
          "the attention layer is out of range");
  require(options.bias.empty() || (attends && options.bias.size() <= kMaxWidth &&
                                   options.bias.size() % options.heads == 0 &&
                                   options.bias.size() / options.heads % 2 == 1),
          "the bias does not match the heads");
  require(options.sink_logits.empty() || options.sink_logits.size() == size_t(options.heads),
          "the sink logits do not match the heads");
  require(!for_outputs || !(writes || watched), "the output rows were already taken");
  check_norm(options.query_norm, size);
  check_norm(options.key_norm, size);
  KindRules& kind = rules_.kinds[options.kind];
  require(!kind.pages || kind.pages == pages, "a kind's pages do not match");
  kind = {pages, std::max(kind.layers, options.layer + 1), kind.written || writes};

  const AttentionKernels kernels = device_->set.attention[pages->format];
  const auto call = [=](AttentionKernel kernel, Rows out) {
    kernel(device_->work, rows_[in], rows_[rotation], options, sliced_spans(for_outputs),
           batch_.kinds[options.kind], *pages, out);
  };
  // Separate ops, because a row may see keys of a later slice.
  const int written = writes ? record(0, 1, [=](Rows) { call(kernels.write, {}); }) : kNone;
  if (!attends) return written;
  if (watched) {
    rules_.watched_kind = options.kind;
    use(in), use(rotation);
    record(0, 1, [=](Rows) {
      if (batch_.watches.empty() || first_row_ > 0) return;
      require(options.heads == pages->heads, "heads that share keys cannot be watched");
      kernels.watch(device_->work, rows_[in], rows_[rotation], options, batch_, *pages);
    });
  }
  use(in), use(rotation);
  const int own = tensors_.size();
  record(options.heads * size, 1, [=](Rows) { call(kernels.attend, rows_[own]); }, true);
  return for_outputs ? output_rows(own) : own;
}

void Program::finish(std::vector<int> results) {
  require(!ended_, "the recording has ended");
  for (const int result : results) use(result);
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
  results_ = std::move(results), ended_ = true;
}

int Program::result_width(size_t index) const {
  require(index < results_.size(), "the results do not match the recording");
  return tensors_[results_[index]].width;
}

Rows Program::slice(int tensor) const {
  return tensor == kNone ? Rows{}
                         : Rows{rows_[tensor][first_row_], row_count_, rows_[tensor].width};
}

std::vector<Span> Program::sliced_spans(bool for_outputs) const {
  std::vector<Span> spans = batch_.spans;
  for (Span& span : spans) {
    int first = std::max(span.first_row, first_row_);
    if (for_outputs) {
      const auto& wanted = batch_.output_rows;
      const auto next =
          std::find_if(wanted.begin(), wanted.end(), [&](int n) { return n >= first; });
      first = next == wanted.end() ? span.first_row + span.rows : *next;
    }
    const int end = std::min(span.first_row + span.rows, first_row_ + row_count_);
    span = {first, span.first_slot + first - span.first_row, std::max(0, end - first)};
  }
  return spans;
}

void Program::start(Batch batch, const std::vector<Rows>& results) {
  require(ended_ && results.size() == results_.size(), "the results do not match the recording");
  rules_.check(batch);
  const auto count_rows = [&](const Tensor& tensor) -> int {
    return tensor.tokens_per_row == kOutputRows ? batch.output_rows.size()
                                                : batch.tokens.size() / tensor.tokens_per_row;
  };
  next_op_ = SIZE_MAX;
  std::vector<size_t> floats(buffers_.size());
  for (int index = 0; index < int(tensors_.size()); ++index) {
    const Tensor& tensor = tensors_[index];
    const Rows rows = rows_[index] = {nullptr, count_rows(tensor), tensor.width};
    if (std::find(results_.begin(), results_.end(), index) == results_.end())
      floats[tensor.buffer] = std::max(floats[tensor.buffer], rows.count * rows.stride());
  }
  for (int index = 0; index < int(tensors_.size()); ++index) {
    const int buffer = tensors_[index].buffer;
    rows_[index].data = buffers_[buffer].reserve<float>(floats[buffer]);
  }
  for (size_t index = 0; index < results.size(); ++index) {
    Rows& own = rows_[results_[index]];
    require(results[index].width == own.width && results[index].count == own.count,
            "a result's array does not match the batch");
    own = results[index];
  }
  batch_ = std::move(batch);
  token_adapters_.clear();
  for (size_t span = 0; span < batch_.adapters.size(); ++span)
    token_adapters_.insert(token_adapters_.end(), batch_.spans[span].rows,
                           batch_.adapters[span].get());
  next_op_ = first_row_ = 0;
}

void Program::run_slice(int most_rows) {
  const int rows = rows_[next_op_].count;
  row_count_ = std::min(most_rows, rows - first_row_);
  if (row_count_ > 0) ops_[next_op_](slice(next_op_));
  if ((first_row_ += row_count_) == rows) ++next_op_, first_row_ = 0;
}

bool Program::run(Batch batch, const std::vector<Rows>& results) {
  start(std::move(batch), results);
  const Device::Turn turn(*device_);
  while (next_op_ < ops_.size() && !cancelled_) run_slice(INT32_MAX);
  const bool ended = next_op_ == ops_.size();
  next_op_ = SIZE_MAX;
  return ended;
}

bool Program::resume(double seconds) {
  constexpr int kSliceRows = 1024, kSliceScores = 1 << 22;  // For each head.
  require(next_op_ < ops_.size(), "no run has been started");
  const Device::Turn turn(*device_);
  const auto started = std::chrono::steady_clock::now();
  const int attending = std::clamp<int>(kSliceScores / (batch_.tokens.size() + 1), 96, kSliceRows);
  do {
    run_slice(tensors_[next_op_].attends ? attending : kSliceRows);
  } while (next_op_ < ops_.size() && !cancelled_ &&
           std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count() <
               seconds);
  return next_op_ == ops_.size();
}

void Program::stop() {
  constexpr size_t kManyTokens = 4096;
  if (batch_.tokens.size() > kManyTokens) buffers_ = std::vector<Scratch>(buffers_.size());
  batch_ = {};
  next_op_ = SIZE_MAX;
}

}  // namespace echoic
