// A tiny model that touches every kernel, to compare one kernel set with another.
#include "runtime/program.h"

namespace echoic {
namespace {

constexpr int kVocabulary = 70, kHidden = 72, kHeadSize = 24, kTokens = 38;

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

Batch make_batch(int first_slot, int rows) {
  Batch batch;
  batch.spans = {{0, first_slot, rows}};
  batch.kinds = {{{}, {{{2, 0, 1}, 0, 0}}, 1}};
  for (int slot = first_slot; slot < first_slot + rows; ++slot) {
    batch.tokens.push_back(slot * 31 % kVocabulary);
    batch.positions.push_back(slot);
    batch.kinds[0].keys.push_back(slot < 30 ? Keys{0, 0, slot + 1, 0}
                                            : Keys{3, slot - 26, slot + 1, 29});
  }
  batch.output_rows = {rows - 1};
  return batch;
}

}  // namespace

std::vector<float> probe(const KernelSet& set) {
  const auto device = std::make_shared<Device>(set, 1);
  Numbers numbers;
  const auto matrix = [&](Format format, int outputs, int inputs, bool gated) {
    const int rows = gated ? 2 * outputs : outputs;
    const auto made = device->new_matrix(format, outputs, inputs, gated, numbers.take(rows, .1f));
    const std::vector<float> weights = numbers.take(rows * inputs, .25f);
    device->pack(*made, {reinterpret_cast<const char*>(weights.data()), Format::kF32, 0, rows},
                 weights.size() * sizeof(float));
    return made;
  };
  const Norm norm{numbers.take(kHidden, 2), 1e-5f};
  const auto pages = std::make_shared<Pages>(Format::kF16, 3, 1, 1, kHeadSize, 16);
  Rope rope;
  for (int pair = 1; pair <= kHeadSize / 2; ++pair) rope.frequencies.push_back(1.0 / (pair * pair));

  Program program(device);
  const auto table = matrix(Format::kBF16, kVocabulary, kHidden, false);
  int x = program.embed(table, 2);
  const int qkv = program.linear(x, matrix(Format::kBF16, 4 * kHeadSize, kHidden, false), {norm},
                                 Program::kNone);
  const int mixed =
      program.attention(qkv, program.rotation(rope, 0), {0, 0, 2, .2f, 20, {}, {}}, pages);
  x = program.linear(mixed, matrix(Format::kF16, kHidden, 2 * kHeadSize, false), {}, x);
  x = program.output_rows(x);
  const int inner = program.linear(x, matrix(Format::kF32, 40, kHidden, true),
                                   {norm, Activation::kSilu}, Program::kNone);
  x = program.linear(inner, matrix(Format::kBF16, kHidden, 40, false), {}, x);
  program.finish(program.linear(program.norm(x, norm, Program::kNone), table, {}, Program::kNone));

  std::vector<float> results;
  for (const Batch& batch : {make_batch(0, kTokens), make_batch(kTokens, 1)}) {
    float values[round_up(kVocabulary, kUnit)];
    const Rows logits{values, 1, kVocabulary};
    program.run(batch, logits);
    results.insert(results.end(), values, values + kVocabulary);
    const int token = device->sample(logits, {{0, 1.5f, 30, .9f, 0, 1, 2, 3, false}})[0];
    results.push_back(token);
    if (token >= 0) results.push_back(device->score(logits, {0}, {token}, {0})[0].logprob);
  }
  return results;
}

bool agrees_with_portable(const KernelSet& set) {
  return probe(set) == probe(find_set("portable"));
}

}  // namespace echoic
