#include "runtime/device.h"

#include <algorithm>
#include <chrono>

namespace echoic {
namespace {

constexpr int kMaxThreads = 1024;
// Matrices lie end to end in arenas, so that they share huge pages and prefetching runs on from
// one into the next.
constexpr size_t kArenaBytes = size_t{512} << 20;

int checked_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count is out of range");
  return threads;
}

size_t pool_bytes(int count, size_t page_bytes) {
  size_t bytes;
  require(count > 0 && !__builtin_mul_overflow(size_t(count), page_bytes, &bytes),
          "the page count is out of range");
  return bytes;
}

int checked_head(int layers, int heads, int head_size, int block) {
  require(layers > 0 && layers <= 4096 && heads > 0 && heads <= 4096,
          "the page shape is out of range");
  require(head_size > 0 && head_size <= kMaxHead && head_size % 2 == 0,
          "the head size is out of range");
  require(block > 0 && block <= 4096 && block % kLanes == 0, "the block size is no multiple of 16");
  return round_up(head_size, kLanes);
}

template <class Body>
double seconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Pages::Pages(Format format, int count, int layers, int heads, int head_size, int block,
             const Pages* pool)
    : format(format),
      count(count),
      layers(layers),
      heads(heads),
      head_size(head_size),
      block(block),
      padded_head(checked_head(layers, heads, head_size, block)),
      half_group_bytes(kLanes * (is_float(format) ? padded_head * element_bytes(format)
                                                  : padded_head + sizeof(float))),
      head_bytes(2 * half_group_bytes * block / kLanes),
      page_bytes(pool ? pool->page_bytes : head_bytes * heads * layers),
      memory(pool ? pool->memory : std::make_shared<Mapping>(pool_bytes(count, page_bytes))),
      data(memory->data()) {
  require(head_bytes * heads * layers <= page_bytes, "the page shape does not match the pool");
  require(format <= Format::kInt8, "pages cannot hold this format");
}

void Matrix::set_bias(const std::vector<float>& values) {
  require(values.empty() || values.size() == size_t(outputs) * (1 + gated),
          "the bias does not match the matrix");
  bias.assign(values.empty() ? 0 : units * kUnit, 0);
  for (int row = 0; row < int(values.size()); ++row) bias[column(row)] = values[row];
}

Device::Device(const KernelSet& set, int threads) : set(set), work(checked_threads(threads)) {}

std::shared_ptr<Matrix> Device::new_matrix(Format format, int outputs, int inputs, bool gated,
                                           const std::vector<float>& bias, std::vector<int> order,
                                           const Packed* packed) {
  require(outputs > 0 && outputs <= kMaxWidth && inputs > 0 && inputs <= kMaxWidth,
          "the matrix shape is out of range");
  const int rows = gated ? 2 * outputs : outputs;
  require(order.empty() || order.size() == size_t(inputs), "the order does not match the matrix");
  for (const int input : order) require(input >= 0 && input < inputs, "an input is out of range");
  auto matrix = std::make_shared<Matrix>();
  matrix->order = std::move(order);
  matrix->format = format;
  matrix->inputs = inputs;
  matrix->outputs = outputs;
  matrix->gated = gated;
  matrix->padded_inputs = round_up(inputs, kUnit);
  matrix->units = ceil_div(rows, kUnit);
  matrix->unit_bytes = column_bytes(format, matrix->padded_inputs) * kUnit;
  if (!is_float(format) && !is_block(format)) matrix->scales.resize(matrix->units * kUnit);
  matrix->set_bias(bias);

  const size_t bytes = matrix->units * matrix->unit_bytes;
  if (packed) {
    require(packed->bytes == bytes && packed->scales.size() == matrix->scales.size(),
            "the packed data does not match the matrix");
    matrix->data = const_cast<char*>(packed->data);
    matrix->scales = packed->scales, matrix->owner = packed->owner, matrix->read_only = true;
    return matrix;
  }
  const Turn turn(*this);
  if (!arena_ || arena_used_ + bytes > arena_->size()) {
    arena_ = std::make_shared<Mapping>(std::max(bytes, kArenaBytes));
    arena_used_ = 0;
  }
  matrix->owner = arena_;
  matrix->data = arena_->data() + arena_used_;
  arena_used_ += bytes;
  // A page is cleared by the thread that first writes to it, while other packers would only wait.
  work.pool.run(int((bytes + kHugePage - 1) / kHugePage),
                [&](int page, int) { matrix->data[page * kHugePage] = 0; });
  return matrix;
}

void Device::pack(Matrix& matrix, const WeightRows& rows, size_t bytes) {
  require(!matrix.read_only &&
              (is_block(matrix.format) ? rows.format == matrix.format : is_float(rows.format)),
          "the rows' format does not match the matrix");
  const int all = matrix.gated ? 2 * matrix.outputs : matrix.outputs;
  require(rows.first >= 0 && rows.count >= 0 && rows.first <= all - rows.count,
          "the rows lie outside the matrix");
  require(bytes == rows.count * column_bytes(rows.format, matrix.inputs),
          "the data does not match the rows");
  const Turn turn(*this);
  set.matrix[matrix.format].pack(work, rows, matrix);
}

std::vector<int> Device::sample(Rows logits, const std::vector<Draw>& draws) {
  for (const Draw& draw : draws) {
    require(draw.row >= 0 && draw.row < logits.count, "a draw's row is out of range");
    require(draw.temperature >= 0 && draw.temperature <= 1e30f && draw.top_k >= 0 &&
                draw.top_p >= 0 && draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1,
            "a draw's setting is out of range");
  }
  std::vector<int> tokens(draws.size());
  const Turn turn(*this);
  set.sample(work, logits, draws, tokens.data());
  return tokens;
}

std::vector<Score> Device::score(Rows logits, const std::vector<int>& rows,
                                 const std::vector<int>& tokens, const std::vector<int>& top) {
  require(tokens.size() == rows.size() && top.size() == rows.size(), "the lists differ in length");
  std::vector<Score> scores(rows.size());
  for (size_t index = 0; index < rows.size(); ++index) {
    require(rows[index] >= 0 && rows[index] < logits.count, "a scored row is out of range");
    require(tokens[index] >= 0 && tokens[index] < logits.width, "a scored token is out of range");
    require(top[index] >= 0, "the count of top tokens is negative");
    scores[index].top_tokens.resize(std::min(top[index], logits.width));
    scores[index].top_logprobs.resize(scores[index].top_tokens.size());
  }
  const Turn turn(*this);
  set.score(work, logits, rows.data(), tokens.data(), scores);
  return scores;
}

double Device::measure_bandwidth(const Mapping& memory, int streams, bool ask_ahead) {
  // An odd count of cache lines per stream keeps the streams out of each other's cache sets.
  constexpr size_t kTaskBytes = 8 * 64 * 2049;
  const int tasks = memory.size() / kTaskBytes;
  const Turn turn(*this);
  return tasks * kTaskBytes / seconds([&] {
           work.run(tasks, 1, [&](int task, float* sink) {
             *sink =
                 set.read_memory(memory.data() + task * kTaskBytes, kTaskBytes, streams, ask_ahead);
           });
         });
}

double Device::measure_multiply_add(Format format, int rounds) {
  require(set.multiply_add[format], "this format has no instructions of its own");
  const Turn turn(*this);
  std::vector<double> operations(64 * work.pool.size());
  const double time = seconds([&] {
    work.run(operations.size(), 1, [&](int task, float* sink) {
      operations[task] = set.multiply_add[format](rounds, *sink = 1);
    });
  });
  return operations[0] * operations.size() / time;
}

}  // namespace echoic
