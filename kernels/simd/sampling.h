// Drawing tokens and scoring them. Ties go to the lowest token id.

constexpr int kDrawChunk = 256;

// NaN if the row holds one.
inline float row_peak(const float* row, int size) {
  Vec peaks[kParts];
  IntVec invalid = {};
  UNROLL for (int part = 0; part < kParts; ++part) peaks[part] = splat(-kInfinity);
  for (int at = 0; at < size; at += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Vec x = load_within(row, at + part * kWidth, size, -kInfinity);
      peaks[part] = max(peaks[part], x);
      invalid |= x != x;
    }
  }
  for (int lane = 0; lane < kWidth; ++lane) {
    if (invalid[lane]) return std::numeric_limits<float>::quiet_NaN();
  }
  return max_lanes(peaks);
}

// Calls visit(token), in order, for each element that is at least `floor`, which visit may raise.
template <class Visit>
INLINE void for_each_at_least(const float* row, int size, const float& floor, const Visit& visit) {
  constexpr float kNever = std::numeric_limits<float>::quiet_NaN();
  for (int at = 0; at < size; at += kWidth) {
    unsigned lanes = lanes_at_least(load_within(row, at, size, kNever), splat(floor));
    for (; lanes; lanes &= lanes - 1) visit(at + __builtin_ctz(lanes));
  }
}

// The sum of weight(at) over the vectors of [begin, end), where `begin` is a multiple of 16.
template <class Weight>
INLINE float sum_over(int begin, int end, const Weight& weight) {
  Vec totals[kParts] = {};
  for (int at = begin; at < end; at += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) totals[part] += weight(at + part * kWidth);
  }
  return sum_lanes(totals);
}

// A number in [0, 1) from the draw's counters alone: SplitMix64's mixer over each in turn.
inline double uniform(const Draw& draw) {
  uint64_t state = 0;
  for (const uint64_t counter : {draw.seed, draw.choice, draw.position}) {
    state += counter + 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return (state >> 11) * 0x1p-53;
}

// Unnormalized probabilities, the largest being 1. Filters zero the tokens that they remove.
class Distribution {
 public:
  static size_t floats(int size) {
    return 2 * size_t(round_up(size, kDrawChunk)) + size / kDrawChunk + 1;
  }

  Distribution(const float* logits, int size, float peak, float temperature, float min_p,
               float* memory)
      : size_(round_up(size, kDrawChunk)),
        weights_(memory),
        candidates_(reinterpret_cast<int*>(memory + size_)),
        chunk_totals_(memory + 2 * size_) {
    const float scale = 1 / temperature;
    reweigh([&](int at) {
      const Vec weight = exp((load_within(logits, at, size, -kInfinity) - peak) * scale);
      return weight >= min_p ? weight : Vec{};
    });
  }

  void keep_count(int count) {
    keep_heaviest(count, [](float) { return uint64_t{1}; });
  }

  // Fixed point makes these sums independent of their order.
  void keep_share(float share) {
    keep_heaviest(static_cast<uint64_t>(total_ * share * 0x1p38),
                  [](float weight) { return uint64_t(static_cast<int64_t>(weight * 0x1p38f)); });
  }

  bool holds(int token) const { return weights_[token] > 0; }

  int pick(double fraction) const {
    double rest = fraction * total_;
    const int chunk = locate(chunk_totals_, size_ / kDrawChunk, rest);
    return chunk * kDrawChunk + locate(weights_ + chunk * kDrawChunk, kDrawChunk, rest);
  }

 private:
  // Rounding may leave something over; the last element with any weight then takes it.
  static int locate(const float* weights, int count, double& rest) {
    int last = 0;
    for (int index = 0; index < count; ++index) {
      if (weights[index] == 0) continue;
      if (rest < weights[index]) return index;
      rest -= weights[index];
      last = index;
    }
    rest = kInfinity;
    return last;
  }

  template <class Weight>
  INLINE void reweigh(const Weight& weight) {
    float* weights = weights_;
    total_ = 0;
    for (int first = 0; first < size_; first += kDrawChunk) {
      total_ += chunk_totals_[first / kDrawChunk] =
          sum_over(first, first + kDrawChunk, [&](int at) {
            const Vec x = weight(at);
            store(weights + at, x);
            return x;
          });
    }
  }

  // Keeps the fewest heaviest tokens whose measures reach the target. A histogram finds the
  // neighbourhood of the last one, so that only that has to be sorted.
  template <class Measure>
  INLINE void keep_heaviest(uint64_t target, const Measure& measure) {
    const float* weights = weights_;
    const auto bucket_of = [&](int token) {
      return (0x3f800000 - load<int32_t>(weights + token)) >> 19;
    };
    constexpr int kBuckets = 16 * 96;
    uint64_t buckets[kBuckets];
    int count = 0;
    uint64_t reached = 0;
    for (const float floor : {0x1p-7f, 0x1p-13f, 0x1p-22f, 0x1p-95f}) {
      std::fill_n(buckets, kBuckets, 0);
      count = reached = 0;
      for_each_at_least(weights, size_, floor, [&](int token) {
        candidates_[count++] = token;
        buckets[bucket_of(token)] += measure(weights[token]);
        reached += measure(weights[token]);
      });
      if (reached >= target) break;
    }
    if (reached < target) return;

    int bucket = 0;
    for (reached = 0; reached + buckets[bucket] < target; ++bucket) reached += buckets[bucket];
    int* end = candidates_;
    for (int index = 0; index < count; ++index) {
      if (bucket_of(candidates_[index]) == bucket) *end++ = candidates_[index];
    }
    std::sort(candidates_, end, [&](int a, int b) {
      return weights[a] != weights[b] ? weights[a] > weights[b] : a < b;
    });
    const int* last = candidates_;
    while ((reached += measure(weights[*last])) < target) ++last;

    const int last_token = *last;
    const float lightest = weights[last_token];
    reweigh([&](int at) {
      const Vec x = load(weights + at);
      const Vec tied = lane_numbers() + at <= last_token ? x : Vec{};
      return x > lightest ? x : x == lightest ? tied : Vec{};
    });
  }

  int size_;
  float* weights_;
  int* candidates_;
  float* chunk_totals_;
  double total_;
};

inline int draw_token(float* logits, int size, const Draw& draw, float* memory) {
  const float peak = row_peak(logits, size);
  if (!std::isfinite(peak)) return -1;
  if (draw.temperature == 0) {
    int best = size;
    for_each_at_least(logits, size, peak, [&](int token) { best = std::min(best, token); });
    return best;
  }
  const float temperature = std::max(draw.temperature, 1e-30f);
  Distribution distribution(logits, size, peak, temperature, draw.min_p, memory);
  if (draw.top_k > 0 && draw.top_k < size) distribution.keep_count(draw.top_k);
  if (draw.top_p < 1) distribution.keep_share(draw.top_p);
  if (draw.write_back) {
    for (int token = 0; token < size; ++token) {
      logits[token] = distribution.holds(token) ? (logits[token] - peak) / temperature : -kInfinity;
    }
  }
  return distribution.pick(uniform(draw));
}

inline void sample(Workspace& work, Rows logits, const std::vector<Draw>& draws, int* tokens) {
  work.run(draws.size(), Distribution::floats(logits.width), [&](int index, float* memory) {
    tokens[index] = draw_token(logits[draws[index].row], logits.width, draws[index], memory);
  });
}

inline void score_token(const float* logits, int size, int token, Score& score) {
  const float peak = row_peak(logits, size);
  double total = 0;
  for (int first = 0; first < size; first += kDrawChunk) {
    total += sum_over(first, first + kDrawChunk, [&](int at) {
      return exp(load_within(logits, at, size, -kInfinity) - peak);
    });
  }
  const double offset = std::isfinite(peak) ? peak + exact_log(total) : total;
  score.logprob = logits[token] - offset;
  score.rank = 1;
  for_each_at_least(logits, size, logits[token], [&](int other) {
    score.rank += other < token || logits[other] > logits[token];
  });

  const int wanted = score.top_tokens.size();
  if (wanted == 0) return;
  int* top = score.top_tokens.data();
  int found = 0;
  float floor = -kInfinity;
  for_each_at_least(logits, size, floor, [&](int other) {
    if (found == wanted && logits[other] <= floor) return;
    int place = found < wanted ? found++ : wanted - 1;
    for (; place > 0 && logits[top[place - 1]] < logits[other]; --place)
      top[place] = top[place - 1];
    top[place] = other;
    if (found == wanted) floor = logits[top[wanted - 1]];
  });
  for (int place = 0; place < wanted; ++place)
    score.top_logprobs[place] = logits[top[place]] - offset;
}

inline void score(Workspace& work, Rows logits, const int* rows, const int* tokens,
                  std::vector<Score>& scores) {
  work.pool.run(scores.size(), [&](int index, int) {
    score_token(logits[rows[index]], logits.width, tokens[index], scores[index]);
  });
}
