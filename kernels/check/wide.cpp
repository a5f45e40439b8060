// The shapes and layouts of the widest set, in plain code that any processor runs.
#include "simd/prelude.h"

#define ECHOIC_BYTE_DOT 1
#define ECHOIC_BFLOAT_DOT 1
namespace echoic::wide {
constexpr int kWidth = 16, kAccumulators = 24, kTileRows = 12;
#include "simd/set.h"
void install(KernelSet& set) { install_all(set); }
}  // namespace echoic::wide
