// The one source of every kernel set. The including file defines, in the set's namespace:
//   kWidth          floats in a vector
//   kAccumulators   vectors of sums that fit in registers beside the operands
//   kTileRows       rows of the tallest tile
// To use instructions by name, it defines ECHOIC_X86 (256 or 512) or ECHOIC_NEON, and to shape the
// loops for dot instructions, ECHOIC_BYTE_DOT or ECHOIC_BFLOAT_DOT.

#if ECHOIC_BYTE_DOT
constexpr bool kByteDot = true;
#else
constexpr bool kByteDot = false;
#endif
#if ECHOIC_BFLOAT_DOT
constexpr bool kBfloatDot = true;
#else
constexpr bool kBfloatDot = false;
#endif

// clang-format off
#include "simd/vector.h"
#include "simd/integer_vector.h"
#include "simd/math.h"
#include "simd/tile.h"
#include "simd/linear.h"
#include "simd/float_scheme.h"
#include "simd/group.h"
#include "simd/integer_schemes.h"
#include "simd/matrix.h"
#include "simd/cache_write.h"
#include "simd/attention.h"
#include "simd/sampling.h"
#include "simd/watch.h"
#include "simd/experts.h"
#include "simd/limits.h"
// clang-format on

// A set that only adds an instruction installs, and so compiles, only the kernels that use it.
template <class Element>
void install_float(KernelSet& set, Format format) {
  set.matrix[format] = kMatrixKernels<FloatScheme<Element>>;
  set.attention[format] = {write_cache<Element>, attend<Element>, watch<Element>};
  set.multiply_add[format] = multiply_add<Element>;
}

template <class Scheme>
void install_integer(KernelSet& set, Format format) {
  set.matrix[format] = kMatrixKernels<Scheme>;
  set.multiply_add[format] = multiply_add_integers<Scheme>;
}

template <class Set>
void install_all(Set& set) {
  install_float<F32>(set, Format::kF32);
  install_float<F16>(set, Format::kF16);
  install_float<BF16>(set, Format::kBF16);
  install_integer<Int8Scheme>(set, Format::kInt8);
  install_integer<Int4Scheme>(set, Format::kInt4);
  set.attention[Format::kInt8] = {write_cache<I8>, attend<I8>, watch<I8>};
  set.elementwise = elementwise;
  set.experts = experts;
  set.sample = sample;
  set.score = score;
  set.read_memory = read_memory;
}
