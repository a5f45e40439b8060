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

// Returns the floating-point operations done. `result` keeps them from being optimized away.
inline double multiply_add(int rounds, float& result) {
  Vec sums[kAccumulators];
  UNROLL for (int index = 0; index < kAccumulators; ++index) sums[index] = splat(result + index);
  const Vec factor = splat(result * 0x1p-10f), step = splat(result + 0.5f);
  for (int round = 0; round < rounds; ++round) {
    UNROLL for (int index = 0; index < kAccumulators; ++index) sums[index] =
        fma(sums[index], factor, step);
  }
  UNROLL for (int index = 0; index < kAccumulators; ++index) result += sums[index][0];
  return 2.0 * rounds * kAccumulators * kWidth;
}
