#include "simd/prelude.h"

#define ECHOIC_X86 512
#define ECHOIC_BFLOAT_DOT 1
ECHOIC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
namespace echoic::avx512_bf16 {
constexpr int kWidth = 16, kAccumulators = 24, kTileRows = 12;
#include "simd/set.h"
void install(KernelSet& set) { install_float<BF16>(set, Format::kBF16); }
}  // namespace echoic::avx512_bf16
ECHOIC_END_TARGET
