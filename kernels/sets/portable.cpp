#include "simd/prelude.h"

namespace echoic::portable {
constexpr int kWidth = 4, kAccumulators = 12, kTileRows = 3;
#include "simd/set.h"
void install(KernelSet& set) { install_all(set); }
}  // namespace echoic::portable
