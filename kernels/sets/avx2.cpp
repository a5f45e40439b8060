#include "simd/prelude.h"

#define ECHOIC_X86 256
ECHOIC_BEGIN_TARGET("avx2,fma,f16c")
namespace echoic::avx2 {
constexpr int kWidth = 8, kAccumulators = 12, kTileRows = 6;
#include "simd/set.h"
void install(KernelSet& set) { install_all(set); }
}  // namespace echoic::avx2
ECHOIC_END_TARGET
