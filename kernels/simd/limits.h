// Loops that do nothing but read, or nothing but multiply: the limits that benchmarks compare with.

// Reads `bytes` as `kStreams` equal streams, since processors differ in which count is fastest.
template <int kStreams>
NOINLINE uint32_t read_streams(const char* data, size_t bytes, bool ask_ahead) {
  WordVec sums[kStreams] = {};
  const size_t length = bytes / kStreams;
  for (size_t at = 0; at < length; at += 64) {
    UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      const char* line = data + stream * length + at;
      if (ask_ahead) prefetch(line + 2048);
      UNROLL for (int part = 0; part < kParts; ++part) sums[stream] +=
          load<WordVec>(line + part * sizeof(Vec));
    }
  }
  uint32_t sum = 0;
  for (const WordVec& vector : sums) {
    for (int lane = 0; lane < kWidth; ++lane) sum += vector[lane];
  }
  return sum;
}

inline uint32_t read_memory(const char* data, size_t bytes, int streams, bool ask_ahead) {
  if (streams == 1) return read_streams<1>(data, bytes, ask_ahead);
  return streams <= 4 ? read_streams<4>(data, bytes, ask_ahead)
                      : read_streams<8>(data, bytes, ask_ahead);
}

// Runs `step` on independent sums, and returns the operations done, given those in a lane of one
// step. `result` keeps them from being optimized away.
template <class Sum, class Step>
INLINE double repeat_step(int rounds, float& result, int operations, const Step& step) {
  Sum sums[kAccumulators];
  UNROLL for (int index = 0; index < kAccumulators; ++index) sums[index] =
      (Sum)splat(result + index);
  const Vec operand = splat(result * 0x1p-10f);
  for (int round = 0; round < rounds; ++round) {
    UNROLL for (int index = 0; index < kAccumulators; ++index) sums[index] =
        step(sums[index], operand);
  }
  UNROLL for (int index = 0; index < kAccumulators; ++index) result += sums[index][0];
  return double(operations) * rounds * kAccumulators * kWidth;
}

template <class Element>
double multiply_add(int rounds, float& result) {
  if constexpr (kPaired<Element> && kBfloatDot) {
    return repeat_step<Vec>(
        rounds, result, 4, [](Vec sum, Vec x) { return dot_bfloats((WordVec)x, (WordVec)x, sum); });
  } else {
    return repeat_step<Vec>(rounds, result, 2, [](Vec sum, Vec x) { return fma(sum, x, x); });
  }
}

template <class Scheme>
double multiply_add_integers(int rounds, float& result) {
  constexpr bool kBytes = kByteDot || std::is_same_v<Scheme, Int4Scheme>;
  return repeat_step<WordVec>(rounds, result, kBytes ? 8 : 4, [](WordVec sum, Vec x) {
    if constexpr (kByteDot) return dot_bytes((WordVec)x, (WordVec)x, sum);
    return sum + (kBytes ? (WordVec)add_byte_products(sum, (WordVec)x)
                         : add_short_products(sum, (WordVec)x));
  });
}
