#include "runtime/scalar_math.h"

#include <cmath>
#include <cstdint>

namespace echoic {

double exact_log(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) {
    mantissa *= 2;
    --exponent;
  }
  // log m = 2 atanh((m - 1) / (m + 1))
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int odd = 21; odd >= 1; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
  return 2 * ratio * series + exponent * 0.6931471805599453;
}

void exact_sincos(double angle, double& sine, double& cosine) {
  // pi/2 in three parts; the first two are short enough to be multiplied without rounding.
  constexpr double kHigh = 0x1.921fbp0, kMiddle = 0x1.5110bp-22, kLow = 0x1.18469898cc517p-44;
  const int64_t quarters =
      static_cast<int64_t>(angle * 0.6366197723675814 + (angle < 0 ? -.5 : .5));
  const double turns = static_cast<double>(quarters);
  const double x = angle - turns * kHigh - turns * kMiddle - turns * kLow;
  constexpr double kSine[] = {
      1. / 6227020800, -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1};
  constexpr double kCosine[] = {1. / 479001600, -1. / 3628800, 1. / 40320, -1. / 720,
                                1. / 24,        -1. / 2,       1};
  double s = 0, c = 0;
  for (int term = 0; term < 7; ++term) {
    s = s * (x * x) + kSine[term];
    c = c * (x * x) + kCosine[term];
  }
  s *= x;
  const double wheel[] = {s, c, -s, -c};
  sine = wheel[quarters & 3];
  cosine = wheel[(quarters + 1) & 3];
}

}  // namespace echoic
