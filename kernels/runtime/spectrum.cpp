#include "runtime/spectrum.h"

#include <algorithm>

#include "runtime/scalar_math.h"
#include "runtime/workspace.h"

namespace echoic {

MelSpectrum::MelSpectrum(const std::vector<float>& filters) {
  require(!filters.empty() && filters.size() % kBins == 0 && filters.size() <= 1024 * kBins,
          "the mel filters do not match the bins");
  for (auto row = filters.begin(); row != filters.end(); row += kBins) {
    auto first = row, end = row + kBins;
    while (first != end && *first == 0) ++first;
    while (first != end && end[-1] == 0) --end;
    bands_.push_back({int(first - row), {first, end}});
  }
  const auto turn = [](int steps, float& real, float& imaginary) {
    double sine, cosine;
    exact_sincos(steps % kWindow * (6.283185307179586 / kWindow), sine, cosine);
    real = cosine, imaginary = -sine;
  };
  for (int a = 0; a < kSide; ++a) {
    for (int b = 0; b < kSide; ++b) {
      float cosine, unused;
      turn(a * kSide + b, cosine, unused);
      hann_[a * kSide + b] = 0.5f - 0.5f * cosine;
      turn(a * b * kSide, turns_[a].real[b], turns_[a].imaginary[b]);
      turn(a * b, twiddles_[a].real[b], twiddles_[a].imaginary[b]);
    }
  }
}

void MelSpectrum::log_powers(const float* samples, float* to) const {
  constexpr float kFloor = 1e-10f;
  if (std::all_of(samples, samples + kWindow, [](float x) { return x == 0; })) {
    std::fill_n(to, mels(), -10.f);  // Most of a short clip is padding.
    return;
  }
  Complex columns[kSide];
  for (int column = 0; column < kSide; ++column) {
    Complex sum{};
    for (int row = 0; row < kSide; ++row) {
      const float x = samples[row * kSide + column] * hann_[row * kSide + column];
      for (int k = 0; k < kSide; ++k) {
        sum.real[k] += x * turns_[row].real[k];
        sum.imaginary[k] += x * turns_[row].imaginary[k];
      }
    }
    const Complex& twiddle = twiddles_[column];
    for (int k = 0; k < kSide; ++k) {
      columns[column].real[k] =
          sum.real[k] * twiddle.real[k] - sum.imaginary[k] * twiddle.imaginary[k];
      columns[column].imaginary[k] =
          sum.real[k] * twiddle.imaginary[k] + sum.imaginary[k] * twiddle.real[k];
    }
  }
  float powers[kWindow];
  for (int block = 0; block * kSide < kBins; ++block) {
    Complex sum{};
    for (int column = 0; column < kSide; ++column) {
      const float real = turns_[block].real[column], imaginary = turns_[block].imaginary[column];
      const Complex& x = columns[column];
      for (int k = 0; k < kSide; ++k) {
        sum.real[k] += x.real[k] * real - x.imaginary[k] * imaginary;
        sum.imaginary[k] += x.real[k] * imaginary + x.imaginary[k] * real;
      }
    }
    for (int k = 0; k < kSide; ++k)
      powers[block * kSide + k] = sum.real[k] * sum.real[k] + sum.imaginary[k] * sum.imaginary[k];
  }
  for (const Band& band : bands_) {
    float power = 0;
    for (size_t bin = 0; bin < band.weights.size(); ++bin)
      power += band.weights[bin] * powers[band.first + bin];
    *to++ = power > kFloor ? exact_log(std::min(power, 1e38f)) * 0.4342944819032518 : -10;
  }
}

}  // namespace echoic
