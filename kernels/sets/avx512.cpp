#include "simd/prelude.h"

#define ECHOIC_X86 512
ECHOIC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace echoic::avx512 {
constexpr int kWidth = 16, kAccumulators = 24, kTileRows = 12;
#include "simd/set.h"
void install(KernelSet& set) { install_all(set); }
}  // namespace echoic::avx512
ECHOIC_END_TARGET
