// A tiny model that touches every kernel, to compare one kernel set with another.
#include "runtime/program.h"

namespace echoic {
namespace {

constexpr int kVocabulary = 70, kHidden = 40, kHeadSize = 12, kBlock = 16;

class Numbers {
 public:
  std::vector<float> take(size_t count, float scale) {
    std::vector<float> values(count);
    for (float& value : values) {
      state_ = state_ * 1664525 + 1013904223;
      value = static_cast<int32_t>(state_) * 0x1p-31f * scale;
    }
    return values;
  }

 private:
  uint32_t state_ = 1;
};

Batch make_batch(int first_slot, int rows, int blocks) {
  Batch batch;
  batch.spans = {{0, first_slot, rows}};
  batch.kinds = {{{}, {{{}, 0, 0}}, 1}};
  for (int block = blocks; block > 0; --block) batch.kinds[0].tables[0].pages.push_back(block - 1);
  for (int slot = first_slot; slot < first_slot + rows; ++slot) {
    batch.tokens.push_back(slot * 31 % kVocabulary);
    batch.positions.push_back(slot);
    batch.kinds[0].keys.push_back(slot < 12 || slot % 2 ? Keys{0, 0, slot + 1, 0}
                                                        : Keys{3, slot - 8, slot + 1, 11});
  }
  batch.output_rows = {rows - 1};
  return batch;
}

void run_model(const KernelSet& set, Format weights, Format cache, int size,
               std::vector<float>& results) {
  const auto device = std::make_shared<Device>(set, 1);
  Numbers numbers;
  const auto matrix = [&](int outputs, int inputs, bool gated = false) {
    const int rows = gated ? 2 * outputs : outputs;
    const auto made = device->new_matrix(weights, outputs, inputs, gated, numbers.take(rows, .1f));
    const std::vector<float> values = numbers.take(rows * inputs, .25f);
    device->pack(*made, {reinterpret_cast<const char*>(values.data()), Format::kF32, 0, rows},
                 values.size() * sizeof(float));
    return made;
  };
  const int prompt = size * size * 4 + 10, inner_width = size * size * 66;
  const int blocks = ceil_div(prompt + 6, kBlock);
  const Norm norm{numbers.take(kHidden, 2), 1e-5f};
  const auto pages = std::make_shared<Pages>(cache, blocks, 1, 1, kHeadSize, kBlock);
  Rope rope;
  for (int pair = 1; pair <= kHeadSize / 2; ++pair) rope.frequencies.push_back(1.0 / (pair * pair));

  constexpr int kNone = Program::kNone;
  Program program(device);
  const auto table = matrix(kVocabulary, kHidden);
  int x = program.embed(table, 2);
  const int qkv = program.linear(x, matrix(4 * kHeadSize, kHidden), {norm}, kNone);
  const int mixed =
      program.attention(qkv, program.rotation(rope, 0), {0, 0, 2, .2f, 20, {}, {}}, pages, false);
  x = program.linear(program.output_rows(mixed), matrix(kHidden, 2 * kHeadSize), {},
                     program.output_rows(x));
  const int inner =
      program.linear(x, matrix(inner_width / 2, kHidden, true), {norm, Activation::kSilu}, kNone);
  x = program.linear(inner, matrix(kHidden, inner_width / 2), {}, x);
  if (size > 1) {
    ExpertOptions options{{}, {}, 2, Routing::kSoftmax, Activation::kGeluTanh};
    for (int expert = 0; expert < 3; ++expert) {
      options.gate_and_up.push_back(matrix(20, kHidden, true));
      options.down.push_back(matrix(kHidden, 20));
    }
    const Norm centred{numbers.take(kHidden, 2), 1e-5f, numbers.take(kHidden, 1)};
    x = program.linear(x, matrix(kHidden, kHidden), {centred, Activation::kGelu}, x);
    x = program.experts(x, program.linear(x, matrix(3, kHidden), {norm}, kNone), options, x);
  }
  x = program.elementwise(x, {norm, 2, Activation::kSilu, 1.5f}, x, x);
  program.finish({program.linear(x, table, {}, kNone)});

  std::vector<Batch> batches{make_batch(0, prompt, blocks)};
  if (size > 1)
    batches.insert(batches.end(),
                   {make_batch(prompt, 5, blocks), make_batch(prompt + 5, 1, blocks)});
  for (const Batch& batch : batches) {
    float values[round_up(kVocabulary, kUnit)];
    const Rows logits{values, 1, kVocabulary};
    program.run(batch, {logits});
    results.insert(results.end(), values, values + kVocabulary);
    const int token = device->sample(logits, {{0, 1.5f, 30, .9f, 0, 1, 2, 3, false}})[0];
    results.push_back(token);
    if (token >= 0) results.push_back(device->score(logits, {0}, {token}, {0})[0].logprob);
  }
}

// Any bytes are a block. These keep the exponents of its scales in range.
void run_blocks(const KernelSet& set, Format format, int size, std::vector<float>& results) {
  const int inputs = 256 * std::min(size, 2), outputs = 9 * size;
  const auto device = std::make_shared<Device>(set, 1);
  Numbers numbers;
  std::vector<char> bytes;
  for (const float value : numbers.take(outputs * column_bytes(format, inputs), 128))
    bytes.push_back((int(value) & 0x9f) | 0x20);
  const auto matrix = device->new_matrix(format, outputs, inputs, false, {});
  device->pack(*matrix, {bytes.data(), format, 0, outputs}, bytes.size());
  Program program(device);
  const Norm norm{numbers.take(inputs, 2), 1e-30f};
  program.finish({program.linear(program.embed(matrix, 1), matrix, {norm}, Program::kNone)});
  for (const int rows : {1, size + 1}) {
    Batch batch;
    batch.spans = {{0, 0, rows}};
    for (int row = 0; row < rows; ++row)
      batch.tokens.push_back(row), batch.positions.push_back(row);
    Rows out{nullptr, rows, outputs};
    std::vector<float> values(rows * out.stride());
    out.data = values.data();
    program.run(batch, {out});
    results.insert(results.end(), values.begin(), values.end());
  }
}

void run_recurrences(const KernelSet& set, int size, std::vector<float>& results) {
  const int heads = 2, key_size = 9 * size, value_size = 19 * size, rows = 2 + size;
  const int width = 2 * key_size + heads * value_size;
  Numbers numbers;
  for (const bool delta : {true, false}) {
    Program program(std::make_shared<Device>(set, 1));
    const auto pool = std::make_shared<Pages>(Format::kF32, 1, 1, size * size, 128, kBlock);
    const int in = program.features(width);
    const int x = program.convolution(
        in, {0, 3, numbers.take(3 * width, 1), numbers.take(width, 1), Activation::kSilu}, pool);
    const RecurrenceOptions options{size_t(2 * round_up(width, kUnit)),
                                    delta,
                                    heads,
                                    1,
                                    key_size,
                                    value_size,
                                    false,
                                    {-.1f, -2},
                                    numbers.take(heads, 2),
                                    numbers.take(heads, 1)};
    program.finish(
        {program.recurrence(x, program.columns(in, 0, heads * (1 + delta)), options, pool)});
    for (const int slot : {0, rows}) {
      const std::vector<float> features = numbers.take(rows * width, 2);
      Batch batch{std::vector<int>(rows), std::vector<int>(rows), {}, {{0, slot, rows}}, {}};
      batch.features = {features.data(), rows, width};
      batch.states = {{{0}, {{rows, {0}}}}};
      Rows out{nullptr, rows, heads * value_size};
      std::vector<float> values(rows * out.stride());
      out.data = values.data();
      program.run(batch, {out});
      results.insert(results.end(), values.begin(), values.end());
    }
  }
}

// Two spans with adapters of different formats, around one without.
void run_adapters(const KernelSet& set, int size, std::vector<float>& results) {
  const int inputs = 37 * size, outputs = 21 * size, rank = 3 * size, rows = 4 + size;
  const auto device = std::make_shared<Device>(set, 1);
  Numbers numbers;
  const auto matrix = device->new_matrix(Format::kF32, outputs, inputs, true, {});
  Program program(device);
  const LinearOptions options{{numbers.take(inputs, 2), 1e-5f}, Activation::kSilu};
  program.finish({program.linear(program.features(inputs), matrix, options, Program::kNone)});
  const std::vector<float> features = numbers.take(rows * inputs, 2);
  Batch batch{std::vector<int>(rows), std::vector<int>(rows), {}, {}, {}};
  batch.spans = {{0, 0, 1}, {1, 0, 1}, {2, 0, rows - 2}};
  batch.features = {features.data(), rows, inputs};
  batch.adapters = {std::make_shared<Adapter>(), nullptr, std::make_shared<Adapter>()};
  for (const int span : {0, 2}) {
    const auto a = numbers.take(rank * inputs, 1), b = numbers.take(2 * outputs * rank, 1);
    batch.adapters[span]->add(matrix, span ? Format::kBF16 : Format::kF32, {a.data(), rank, inputs},
                              {b.data(), 2 * outputs, rank}, numbers.take(rank, 1));
  }
  Rows out{nullptr, rows, outputs};
  std::vector<float> values(rows * out.stride());
  out.data = values.data();
  program.run(batch, {out});
  for (int row = 0; row < rows; ++row) results.insert(results.end(), out[row], out[row] + outputs);
}

}  // namespace

std::vector<float> probe(const KernelSet& set, int size) {
  std::vector<float> results;
  for (int index = 0; index < kFormats; ++index) {
    const auto format = static_cast<Format>(index);
    is_block(format)
        ? run_blocks(set, format, size, results)
        : run_model(set, format, format == Format::kInt4 ? Format::kBF16 : format, size, results);
  }
  run_recurrences(set, size, results);
  run_adapters(set, size, results);
  return results;
}

bool agrees_with_portable(const KernelSet& set) {
  return probe(set, 1) == probe(find_set("portable"), 1);
}

}  // namespace echoic
