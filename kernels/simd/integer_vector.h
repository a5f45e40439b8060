// Integer products. Sums wrap around, and are exact wherever the true result fits.

using ShortVec = int16_t __attribute__((vector_size(kWidth * 4)));
using UnsignedShortVec = uint16_t __attribute__((vector_size(kWidth * 4)));
using QuarterVec = uint8_t __attribute__((vector_size(kWidth)));

// In each word, the sum of the products of two pairs of signed shorts.
INLINE WordVec add_short_products(WordVec a, WordVec b) {
#if ECHOIC_X86 == 512
  return (WordVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif ECHOIC_X86 == 256
  return (WordVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return (WordVec)(((IntVec)(a << 16) >> 16) * ((IntVec)(b << 16) >> 16)) +
         (WordVec)(((IntVec)a >> 16) * ((IntVec)b >> 16));
#endif
}

// In each short, the sum of the products of two small unsigned bytes and two signed ones.
INLINE UnsignedShortVec add_byte_products(WordVec small, WordVec signed_bytes) {
#if ECHOIC_X86 == 512
  return (UnsignedShortVec)_mm512_maddubs_epi16((__m512i)small, (__m512i)signed_bytes);
#elif ECHOIC_X86 == 256
  return (UnsignedShortVec)_mm256_maddubs_epi16((__m256i)small, (__m256i)signed_bytes);
#else
  const auto a = (UnsignedShortVec)small, b = (UnsignedShortVec)signed_bytes;
  return (a & 0xff) * (UnsignedShortVec)((ShortVec)(b << 8) >> 8) +
         (a >> 8) * (UnsignedShortVec)((ShortVec)b >> 8);
#endif
}

// Without this prefix, the assembler would choose AVX-512's form of a dot instruction.
#if ECHOIC_X86 == 256
#define ECHOIC_DOT_ENCODING "%{vex%} "
#else
#define ECHOIC_DOT_ENCODING
#endif

// What dot_bytes takes off each unsigned byte.
#if ECHOIC_NEON
constexpr int kDotBias = 128;
#else
constexpr int kDotBias = 0;
#endif

// Adds to each word the products of four unsigned bytes, less kDotBias, and four signed ones.
INLINE WordVec dot_bytes(WordVec bytes, WordVec signed_bytes, WordVec sum) {
#if ECHOIC_X86 && ECHOIC_BYTE_DOT
  // GCC 12 copies the sum to another register and back around the intrinsic.
  asm(ECHOIC_DOT_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(bytes), "v"(signed_bytes));
  return sum;
#elif ECHOIC_NEON
  return (WordVec)vdotq_s32((int32x4_t)sum, (int8x16_t)(bytes ^ 0x80808080),
                            (int8x16_t)signed_bytes);
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += (bytes >> shift & 0xff) * (WordVec)((IntVec)(signed_bytes << (24 - shift)) >> 24);
  }
  return sum;
#endif
}

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float kIntegerShift = 0x1.8p23f;
INLINE Vec nearest(Vec x) { return x + kIntegerShift - kIntegerShift; }
INLINE WordVec to_integer(Vec x) { return (WordVec)(x + kIntegerShift) - 0x4b400000; }

INLINE IntVec load_signed_bytes(const void* from) {
#if ECHOIC_X86 == 512
  return (IntVec)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif ECHOIC_X86 == 256
  return (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kWidth)));
  return __builtin_convertvector(load<Bytes>(from), IntVec);
#endif
}

INLINE void store_bytes(void* to, WordVec words) {
#if ECHOIC_X86 == 256
  const __m256i low = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_unpacklo_epi32(_mm256_castsi256_si128(low),
                                                                 _mm256_extracti128_si256(low, 1)));
#else
  store(to, __builtin_convertvector(words, QuarterVec));
#endif
}

// Stores vector `v` of a left operand's whole numbers. Shorts are in the order 0, 2, 1, 3, to meet
// the even and the odd bytes of a word of weights.
template <bool kShorts>
INLINE void put_integers(char* to, int v, Vec rounded) {
  if constexpr (kShorts) {
    const Vec swapped = (lane_numbers() + 1) & 2 ? partner<3>(rounded) : rounded;
    store(to + v * sizeof(HalfVec), __builtin_convertvector(to_integer(swapped), HalfVec));
  } else {
    store_bytes(to + v * kWidth, to_integer(rounded));
  }
}

// Replaces each byte, which is below 16, by that entry of the table.
INLINE WordVec look_up_bytes(const uint8_t (&table)[16], WordVec bytes) {
#if ECHOIC_X86 == 512
  return (WordVec)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)),
                                      (__m512i)bytes);
#elif ECHOIC_X86 == 256
  return (WordVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                      (__m256i)bytes);
#elif ECHOIC_NEON
  return (WordVec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
#else
  uint8_t found[sizeof bytes];
  store(found, bytes);
  for (uint8_t& byte : found) byte = table[byte];
  return load<WordVec>(found);
#endif
}

// Stops the compiler from regrouping integer sums, which costs more registers than there are.
INLINE WordVec pinned(WordVec x) {
#if ECHOIC_X86
  asm("" : "+v"(x));
#endif
  return x;
}

INLINE WordVec dot_shorts(WordVec a, WordVec b, WordVec sum) {
#if ECHOIC_X86 && ECHOIC_BYTE_DOT
  asm(ECHOIC_DOT_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return pinned(sum + add_short_products(a, b));
#endif
}

// The larger of two magnitudes, where NaN is the largest.
INLINE Vec max_bits(Vec a, Vec b) { return (Vec)((IntVec)a > (IntVec)b ? (IntVec)a : (IntVec)b); }
