#include "simd/prelude.h"

#define ECHOIC_NEON 1
#define ECHOIC_BYTE_DOT 1
#if defined(__clang__)
ECHOIC_BEGIN_TARGET("dotprod")
#else
ECHOIC_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace echoic::neon {
constexpr int kWidth = 4, kAccumulators = 24, kTileRows = 6;
#include "simd/set.h"
void install(KernelSet& set) { install_all(set); }
}  // namespace echoic::neon
ECHOIC_END_TARGET
