#include "simd/prelude.h"

#define ECHOIC_X86 256
#define ECHOIC_BYTE_DOT 1
ECHOIC_BEGIN_TARGET("avx2,fma,f16c")
namespace echoic::avx_vnni {
constexpr int kWidth = 8, kAccumulators = 12, kTileRows = 6;
#include "simd/set.h"
void install(KernelSet& set) { install_integers(set); }
}  // namespace echoic::avx_vnni
ECHOIC_END_TARGET
