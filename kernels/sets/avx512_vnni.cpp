#include "simd/prelude.h"

#define ECHOIC_X86 512
#define ECHOIC_BYTE_DOT 1
ECHOIC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace echoic::avx512_vnni {
constexpr int kWidth = 16, kAccumulators = 24, kTileRows = 12;
#include "simd/set.h"
void install(KernelSet& set) { install_integers(set); }
}  // namespace echoic::avx512_vnni
ECHOIC_END_TARGET
