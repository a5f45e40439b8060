#include "runtime/adapter.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace echoic {
namespace {

constexpr size_t kArenaBytes = size_t{32} << 20, kMostShift = 1 << 16;

// Writes one number of a pair of vectors. In bfloat16, the two vectors share their words.
void put(char* pair, Format format, int which, int lane, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  if (format == Format::kF32)
    return void(std::memcpy(pair + (which * kLanes + lane) * 4, &bits, 4));
  const uint16_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  std::memcpy(pair + (lane * 2 + which) * 2, &rounded, 2);
}

}  // namespace

void Adapter::add(std::shared_ptr<Matrix> matrix, Format format, Features a, Features b,
                  std::vector<float> scales) {
  const int rank = a.count, rows = matrix->outputs * (1 + matrix->gated);
  require(format == Format::kF32 || format == Format::kBF16, "an adapter cannot have this format");
  require(rank > 0 && a.width == matrix->inputs && b.count == rows && b.width == rank &&
              scales.size() == size_t(rank),
          "an adapter does not match its matrix");
  LowRank made{format, round_up(rank, LowRank::kRanks), std::move(scales)};
  made.scales.resize(made.rank);

  // The parts of a fused matrix have ranks of their own, so most of `b` is zero.
  made.panels.assign(matrix->units * kUnit / kLanes, {made.rank, 0, nullptr});
  for (int row = 0; row < rows; ++row) {
    LowRank::Panel& panel = made.panels[matrix->column(row) / kLanes];
    for (int at = 0; at < rank; ++at) {
      if (b[row][at] == 0) continue;
      panel.first = std::min(panel.first, at / 2 * 2),
      panel.end = std::max(panel.end, at / 2 * 2 + 2);
    }
  }

  const size_t pair_bytes = 2 * kLanes * element_bytes(format);
  const size_t chunks = matrix->padded_inputs / (2 * kLanes);
  size_t pairs = made.rank * chunks;
  for (const LowRank::Panel& panel : made.panels) pairs += std::max(0, panel.end - panel.first) / 2;
  made.a = allocate(pairs * pair_bytes);
  for (int at = 0; at < rank; ++at) {
    for (int input = 0; input < a.width; ++input) {
      const size_t chunk = at / LowRank::kRanks * chunks + input / (2 * kLanes);
      put(made.a + (chunk * LowRank::kRanks + at % LowRank::kRanks) * pair_bytes, format,
          input / kLanes % 2, input % kLanes, a[at][input]);
    }
  }
  char* next = made.a + made.rank * chunks * pair_bytes;
  for (LowRank::Panel& panel : made.panels)
    panel.b = next, next += std::max(0, panel.end - panel.first) / 2 * pair_bytes;
  for (int row = 0; row < rows; ++row) {
    const int column = matrix->column(row);
    const LowRank::Panel& panel = made.panels[column / kLanes];
    for (int at = panel.first; at < std::min(rank, panel.end); ++at)
      put(panel.b + (at - panel.first) / 2 * pair_bytes, format, at % 2, column % kLanes,
          b[row][at]);
  }
  changes_[matrix.get()] = std::move(made);
  matrices_.push_back(std::move(matrix));
}

const LowRank* Adapter::find(const Matrix& matrix) const {
  const auto found = changes_.find(&matrix);
  return found == changes_.end() ? nullptr : &found->second;
}

// Zeroed, and end to end, so that the small pieces share huge pages.
char* Adapter::allocate(size_t bytes) {
  if (arenas_.empty() || arena_used_ + bytes > arenas_.back()->size()) {
    arenas_.push_back(std::make_shared<Mapping>(std::max(bytes + kMostShift, kArenaBytes)));
    // A step reads the same places of several adapters, which would share their cache sets.
    static std::atomic<size_t> count{0};
    arena_used_ = count++ * 137 * 64 % kMostShift;
  }
  arena_used_ += bytes;
  return arenas_.back()->data() + arena_used_ - bytes;
}

}  // namespace echoic
