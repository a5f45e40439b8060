// A program's ops on signals: tensors whose rows, end to end, are one sequence of numbers.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/spectrum.h"

namespace echoic {

int Program::unfold(int in, int start, int width) {
  require(use(in).tokens_per_row == 1 && width > 0 && width <= kMaxWidth && start >= -kMaxWidth &&
              start <= kMaxWidth,
          "the unfolded range is out of range");
  require(use(in).width > 0, "unknown tensor");
  return record(width, 1, [this, in, start](Rows out) {
    const Rows from = rows_[in];
    const int64_t length = int64_t{from.count} * from.width;
    device_->work.pool.run(out.count, [&](int row, int) {
      const int64_t first = int64_t{first_row_ + row} * from.width + start;
      const int64_t end = std::min(length, first + out.width);
      std::fill_n(out[row], out.width, 0.f);
      for (int64_t at = std::max<int64_t>(first, 0), count; at < end; at += count) {
        count = std::min(end - at, from.width - at % from.width);
        std::copy_n(from[at / from.width] + at % from.width, count, out[row] + (at - first));
      }
    });
  });
}

int Program::log_mel(int in, const std::vector<float>& filters) {
  constexpr int kHop = MelSpectrum::kHop, kWindow = MelSpectrum::kWindow;
  const Tensor samples = use(in);
  require(samples.tokens_per_row == 1 && samples.width >= 2 * kHop && samples.width <= 64 * kHop &&
              samples.width % kHop == 0,
          "the samples do not match the hop");
  const auto spectrum = std::make_shared<MelSpectrum>(filters);
  const int frames = samples.width / kHop, width = frames * spectrum->mels();
  const int logs = record(width, 1, [this, in, frames, spectrum](Rows out) {
    const Rows from = rows_[in];
    const int64_t last = int64_t{from.count} * from.width - 1;
    device_->work.pool.run(out.count * frames, [&](int frame, int) {
      float window[kWindow];
      const int64_t first = (int64_t{first_row_} * frames + frame) * kHop - kWindow / 2;
      for (int index = 0; index < kWindow;) {
        const int64_t at = first + index, mirrored = at < 0 ? -at : at > last ? 2 * last - at : at;
        const int column = mirrored % from.width;
        const int count = at == mirrored ? std::min(kWindow - index, from.width - column) : 1;
        std::copy_n(from[mirrored / from.width] + column, count, window + index);
        index += count;
      }
      spectrum->log_powers(window, out[frame / frames] + frame % frames * spectrum->mels());
    });
  });
  use(logs);
  return record(width, 1, [this, logs](Rows out) {
    const Rows all = rows_[logs];
    float peak = -10;
    for (int row = 0; row < all.count; ++row)
      peak = std::max(peak, *std::max_element(all[row], all[row] + all.width));
    for (int row = 0; row < out.count; ++row) {
      for (int at = 0; at < out.width; ++at)
        out[row][at] = (std::max(all[first_row_ + row][at], peak - 8) + 4) / 4;
    }
  });
}

}  // namespace echoic
