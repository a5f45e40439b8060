// Log-mel features in plain float arithmetic, which gives the same bits on every processor.
#pragma once

#include <vector>

namespace echoic {

class MelSpectrum {
 public:
  static constexpr int kWindow = 400, kHop = 160, kBins = kWindow / 2 + 1;

  // `filters` is [mel][kBins].
  explicit MelSpectrum(const std::vector<float>& filters);
  int mels() const { return bands_.size(); }
  // The base-10 logarithm of each filter's power, for kWindow samples under a Hann window.
  void log_powers(const float* samples, float* to) const;

 private:
  // The transform is two passes of 20 by 20.
  static constexpr int kSide = 20;
  struct Band {
    int first;
    std::vector<float> weights;
  };
  struct Complex {
    float real[kSide], imaginary[kSide];
  };

  std::vector<Band> bands_;
  float hann_[kWindow];
  Complex turns_[kSide];     // [a][b] is a * b twentieths of a turn.
  Complex twiddles_[kSide];  // [a][b] is a * b four-hundredths.
};

}  // namespace echoic
