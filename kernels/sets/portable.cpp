#include "simd/prelude.h"

namespace echoic::portable {
constexpr char kName[] = "portable";
constexpr int kWidth = 4, kAccumulators = 12, kTileRows = 3;
#include "simd/set.h"
}  // namespace echoic::portable
