// A kernel set includes this first, then opens its instruction set and its namespace, then includes
// simd/set.h. Shared and standard code is thereby compiled for the baseline processor in every set,
// and it does not matter which copy the linker keeps.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "runtime/blocks.h"
#include "runtime/scalar_math.h"
#include "runtime/types.h"

#if defined(__x86_64__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 finds this in its own intrinsics.
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ECHOIC_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define ECHOIC_BEGIN_TARGET(features) \
  ECHOIC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ECHOIC_END_TARGET ECHOIC_PRAGMA(clang attribute pop)
#define UNROLL ECHOIC_PRAGMA(unroll)
#else
#define ECHOIC_BEGIN_TARGET(features) \
  ECHOIC_PRAGMA(GCC push_options) ECHOIC_PRAGMA(GCC target(features))
#define ECHOIC_END_TARGET ECHOIC_PRAGMA(GCC pop_options)
#define UNROLL ECHOIC_PRAGMA(GCC unroll 32)
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

// Unrolled and inlined code takes minutes to instrument or to emulate, and checks nothing more.
#if defined(ECHOIC_QUICK_BUILD)
#undef UNROLL
#define UNROLL
#undef INLINE
#define INLINE inline
#endif
