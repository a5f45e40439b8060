#pragma once

// libm's results differ between systems. These use only IEEE operations, in a fixed order.
namespace echoic {

// For finite x > 0.
double exact_log(double x);
// For |angle| < 2^32.
void exact_sincos(double angle, double& sine, double& cosine);

}  // namespace echoic
