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
#include "simd/low_rank.h"
#include "simd/linear.h"
#include "simd/float_scheme.h"
#include "simd/group.h"
#include "simd/integer_schemes.h"
#include "simd/block_types.h"
#include "simd/block_scheme.h"
#include "simd/matrix.h"
#include "simd/cache_write.h"
#include "simd/attention.h"
#include "simd/sampling.h"
#include "simd/watch.h"
#include "simd/experts.h"
#include "simd/recurrent.h"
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

template <class... Types>
void install_blocks(KernelSet& set) {
  ((set.matrix[Types::kFormat] = kBlockKernels<BlockScheme<Types>>), ...);
}

template <class Set>
void install_integers(Set& set) {
  install_integer<Int8Scheme>(set, Format::kInt8);
  install_integer<Int4Scheme>(set, Format::kInt4);
  install_blocks<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
                 NVFP4, Affine<Format::kAffine4x32, 4>, Affine<Format::kAffine4x128, 4>,
                 Affine<Format::kAffine8x32, 8>, Affine<Format::kAffine8x128, 8>>(set);
}

template <class Set>
void install_all(Set& set) {
  install_float<F32>(set, Format::kF32);
  install_float<F16>(set, Format::kF16);
  install_float<BF16>(set, Format::kBF16);
  install_integers(set);
  set.matrix[Format::kFP8] = kBlockKernels<Fp8Scheme>;
  set.attention[Format::kInt8] = {write_cache<I8>, attend<I8>, watch<I8>};
  set.elementwise = elementwise;
  set.experts = experts;
  set.shrink = shrink;
  set.convolve = convolve;
  set.recur = recur;
  set.sample = sample;
  set.score = score;
  set.read_memory = read_memory;
}
