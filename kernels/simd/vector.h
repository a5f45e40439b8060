// Vectors of the set's width. Each primitive has a plain definition, and some have an instruction
// that gives the same bits.

using Vec = float __attribute__((vector_size(kWidth * 4)));
using IntVec = int32_t __attribute__((vector_size(kWidth * 4)));
using WordVec = uint32_t __attribute__((vector_size(kWidth * 4)));
using HalfVec = uint16_t __attribute__((vector_size(kWidth * 2)));

constexpr int kParts = kLanes / kWidth;  // Vectors in 16 logical lanes.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class V = Vec>
INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps the sign of -0, so compilers reduce it to a broadcast.
INLINE Vec splat(float value) { return value - Vec{}; }

INLINE IntVec lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<IntVec>(kNumbers);
}

// Elements `at` onwards of an array of `size`, with `fill` past its end.
INLINE Vec load_within(const float* array, int at, int size, float fill = 0) {
  if (at + kWidth <= size) return load(array + at);
  float lanes[kWidth];
  for (int lane = 0; lane < kWidth; ++lane)
    lanes[lane] = at + lane < size ? array[at + lane] : fill;
  return load(lanes);
}

INLINE void store_within(float* array, int at, int size, Vec value) {
  if (at + kWidth <= size) return store(array + at, value);
  for (int lane = 0; at + lane < size; ++lane) array[at + lane] = value[lane];
}

// Both give `b` if either is NaN.
INLINE Vec max(Vec a, Vec b) {
#if ECHOIC_X86 == 512
  return _mm512_max_ps(a, b);
#elif ECHOIC_X86 == 256
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
INLINE Vec min(Vec a, Vec b) {
#if ECHOIC_X86 == 512
  return _mm512_min_ps(a, b);
#elif ECHOIC_X86 == 256
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if ECHOIC_X86 == 512
  return _mm512_fmadd_ps(a, b, c);
#elif ECHOIC_X86 == 256
  return _mm256_fmadd_ps(a, b, c);
#elif ECHOIC_NEON
  return vfmaq_f32(c, a, b);
#else
  for (int lane = 0; lane < kWidth; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

// Bit i is set where a[i] >= b[i].
INLINE unsigned lanes_at_least(Vec a, Vec b) {
#if ECHOIC_X86 == 512
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif ECHOIC_X86 == 256
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
#else
  const IntVec bits = (a >= b) & ((IntVec{} + 1) << lane_numbers());
  unsigned mask = 0;
  for (int lane = 0; lane < kWidth; ++lane) mask |= bits[lane];
  return mask;
#endif
}

INLINE Vec from_half(HalfVec half) {
#if ECHOIC_X86 == 512
  return _mm512_cvtph_ps((__m256i)half);
#elif ECHOIC_X86 == 256
  return _mm256_cvtph_ps((__m128i)half);
#elif ECHOIC_NEON
  return vcvt_f32_f16((float16x4_t)half);
#else
  const WordVec bits = __builtin_convertvector(half, WordVec);
  const WordVec size = (bits & 0x7fff) << 13;
  const WordVec finite = (WordVec)((Vec)size * 0x1p112f);
  return (Vec)((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest even, and stops at the largest finite value.
INLINE HalfVec to_half(Vec value) {
  value = max(splat(-65504), min(splat(65504), value));
#if ECHOIC_X86 == 512
  return (HalfVec)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif ECHOIC_X86 == 256
  return (HalfVec)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif ECHOIC_NEON
  return (HalfVec)vcvt_f16_f32(value);
#else
  const WordVec size = (WordVec)value & 0x7fffffff;
  const WordVec subnormal = (WordVec)((Vec)size + 0.5f) - 0x3f000000;
  const WordVec normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  WordVec bits = size < 0x38800000 ? subnormal : normal;
  bits = size > 0x7f800000 ? WordVec{} + 0x7e00 : bits;
  return __builtin_convertvector(bits | ((WordVec)value >> 16 & 0x8000), HalfVec);
#endif
}

// Smaller numbers become zero in bfloat16. No product or sum of such numbers is then subnormal,
// which is the only case where a bf16 dot instruction differs from two FMAs.
constexpr float kSmallestBfloat = 0x1p-50f;

INLINE Vec magnitude(Vec x) { return (Vec)((WordVec)x & 0x7fffffff); }
INLINE Vec flush_small(Vec x) { return magnitude(x) < kSmallestBfloat ? Vec{} : x; }

// The nearest bfloat16, in the high half of each word.
INLINE WordVec to_bfloat(Vec value) {
  const WordVec bits = (WordVec)value;
  const WordVec rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return value == value ? rounded : WordVec{} + 0x7fc00000;
}

INLINE HalfVec to_packed_bfloat(Vec value) {
#if ECHOIC_X86 && ECHOIC_BFLOAT_DOT
  return (HalfVec)_mm512_cvtneps_pbh(value);
#else
  return __builtin_convertvector(to_bfloat(value) >> 16, HalfVec);
#endif
}

// Adds the products of two pairs of bfloat16 in each lane, the high pair first.
INLINE Vec dot_bfloats(WordVec a, WordVec b, Vec sum) {
#if ECHOIC_X86 && ECHOIC_BFLOAT_DOT
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum = fma((Vec)(a & 0xffff0000), (Vec)(b & 0xffff0000), sum);
  return fma((Vec)(a << 16), (Vec)(b << 16), sum);
#endif
}

// The word at `from`, in every lane.
INLINE WordVec splat_word(const void* from) { return WordVec{} + load<uint32_t>(from); }

// Each lane's value from the lane whose number differs in the bit `kDistance`.
template <int kDistance, size_t... kLane>
INLINE Vec partner(Vec x, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(x, IntVec{int(kLane ^ kDistance)...});
#endif
}
template <int kDistance>
INLINE Vec partner(Vec x) {
  return partner<kDistance>(x, std::make_index_sequence<kWidth>());
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE void prefetch_floats(const float* from, int count) {
  for (int at = 0; at < count; at += kLanes) prefetch(from + at);
}

INLINE void prefetch_to_write(const void* address) {
#if ECHOIC_X86
  asm("prefetchw %0" : : "m"(*static_cast<const char*>(address)));  // Older processors ignore it.
#else
  __builtin_prefetch(address, 1);
#endif
}

// Folds 16 logical lanes in halves, so that the order does not depend on the vector width.
template <class Combine>
INLINE float fold(const Vec (&parts)[kParts], Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[4];
  __builtin_memcpy(quads, parts, sizeof quads);
  const Quad quad = combine(combine(quads[0], quads[2]), combine(quads[1], quads[3]));
  return combine(combine(quad[0], quad[2]), combine(quad[1], quad[3]));
}
INLINE float sum_lanes(const Vec (&parts)[kParts]) {
  return fold(parts, [](auto a, auto b) { return a + b; });
}
INLINE float max_lanes(const Vec (&parts)[kParts]) {
  return fold(parts, [](auto a, auto b) { return a > b ? a : b; });
}
