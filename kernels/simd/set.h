// The one source of every kernel set. The including file defines, in the set's namespace:
//   kWidth          floats in a vector
//   kAccumulators   vectors of sums that fit in registers beside the operands
//   kTileRows       rows of the tallest tile
// and, to use instructions by name, ECHOIC_X86 (256 or 512) or ECHOIC_NEON.

// clang-format off
#include "simd/vector.h"
#include "simd/math.h"
#include "simd/tile.h"
#include "simd/linear.h"
#include "simd/float_scheme.h"
#include "simd/matrix.h"
#include "simd/cache_write.h"
#include "simd/attention.h"
#include "simd/sampling.h"
#include "simd/limits.h"
// clang-format on

extern const KernelSet kSet{kName,     pack,   embed, norm,        linear,
                            attention, sample, score, read_memory, multiply_add};
