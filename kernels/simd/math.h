// Elementwise functions and row norms.

// Below `floor` the result is zero, which keeps slow subnormals out of the sums that follow.
INLINE Vec exp(Vec x, float floor = -60) {
  constexpr float kRound = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  const Vec bounded = min(splat(87), max(splat(-61), x));
  const Vec shifted = fma(bounded, splat(1.44269504f), splat(kRound));
  const Vec twos = shifted - kRound;
  const Vec rest = fma(twos, splat(1.90465430e-9f), fma(twos, splat(-0.693147182f), bounded));
  Vec series = fma(splat(1.38368458e-3f), rest, splat(8.37481581e-3f));
  series = fma(series, rest, splat(4.16682251e-2f));
  series = fma(series, rest, splat(1.66664198e-1f));
  series = fma(series, rest, splat(4.99999911e-1f));
  series = fma(series, rest, splat(1));
  series = fma(series, rest, splat(1));
  return x < floor ? Vec{} : series * (Vec)((WordVec)shifted << 23);
}

// For x <= 0, to within a twentieth of bfloat16's rounding.
INLINE Vec rough_exp(Vec x, float floor) {
  const Vec shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));
  const Vec rest = fma(x, splat(1.44269504f), 0x1.8p23f - shifted);
  Vec series = fma(splat(0.0550089f), rest, splat(0.2422110f));
  series = fma(fma(series, rest, splat(0.6932829f)), rest, splat(1));
  return x < floor ? Vec{} : (Vec)((WordVec)series + ((WordVec)shifted << 23));
}

INLINE float exp(float x) { return exp(splat(x))[0]; }

INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1); }

// The share of a standard normal distribution that lies below x. Abramowitz and Stegun, 7.1.26.
INLINE Vec normal_share(Vec x) {
  const Vec t = 1 / fma(magnitude(x), splat(0.231641888f), splat(1));
  Vec series = fma(splat(0.530702715f), t, splat(-0.726576014f));
  series = fma(fma(series, t, splat(0.710706871f)), t, splat(-0.142248368f));
  const Vec tail = fma(series, t, splat(0.127414796f)) * t * exp(x * x * -0.5f);
  return x < 0 ? tail : 1 - tail;
}

template <int kCount>
INLINE void activate(Vec (&values)[kCount], Activation activation) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) {
    UNROLL for (Vec& x : values) x = max(Vec{}, x);
  } else if (activation == Activation::kRelu2) {
    UNROLL for (Vec& x : values) x *= max(Vec{}, x);
  } else if (activation == Activation::kSigmoid) {
    UNROLL for (Vec& x : values) x = 1 / (exp(-x) + 1);
  } else if (activation == Activation::kGelu) {
    UNROLL for (Vec& x : values) x *= normal_share(x);
  } else if (activation == Activation::kGeluTanh) {
    UNROLL for (Vec& x : values) x /=
        exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))) + 1;
  } else {
    if (activation == Activation::kClampedGate) {
      UNROLL for (Vec& x : values) x = min(splat(kGateLimit), x);
    }
    const float slope = activation == Activation::kSilu ? -1 : -1.702f;
    UNROLL for (Vec& x : values) x /= exp(x * slope) + 1;
  }
}

// A mean over a row, where add_term(at, sum) adds the terms of one vector.
template <class Term>
INLINE float mean_over(int width, const Term& add_term) {
  Vec sums[kParts] = {};
  for (int at = 0; at < width; at += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) sums[part] =
        add_term(at + part * kWidth, sums[part]);
  }
  return sum_lanes(sums) / width;
}

// Reads a row through a norm, with zeros past its end.
class NormedRow {
 public:
  INLINE NormedRow(const float* row, int width, const Norm& norm, int first_weight = 0)
      : row_(row),
        weights_(norm.weights.empty() ? nullptr : norm.weights.data() + first_weight),
        bias_(norm.bias.empty() ? nullptr : norm.bias.data() + first_weight),
        width_(width) {
    if (!weights_) return;
    if (bias_)
      mean_ = mean_over(width, [&](int at, Vec sum) { return sum + load_within(row, at, width); });
    const float variance = mean_over(width, [&](int at, Vec sum) {
      const Vec x = load_within(row, at, width, mean_) - mean_;
      return fma(x, x, sum);
    });
    scale_ = 1 / __builtin_sqrtf(variance + norm.epsilon);
  }

  INLINE Vec operator[](int at) const {
    Vec x = load_within(row_, at, width_);
    if (weights_) x = (x - mean_) * scale_ * load_within(weights_, at, width_);
    return bias_ ? x + load_within(bias_, at, width_) : x;
  }

  // The same, with the checks made once for several vectors.
  template <int kCount>
  INLINE void read(int at, Vec (&to)[kCount]) const {
    if (__builtin_expect(at + kCount * kWidth > width_, false)) {
      UNROLL for (int v = 0; v < kCount; ++v) to[v] = (*this)[at + v * kWidth];
      return;
    }
    UNROLL for (int v = 0; v < kCount; ++v) to[v] = load(row_ + at + v * kWidth);
    if (!weights_) return;
    UNROLL for (int v = 0; v < kCount; ++v) to[v] =
        (to[v] - mean_) * scale_ * load(weights_ + at + v * kWidth);
    if (!bias_) return;
    UNROLL for (int v = 0; v < kCount; ++v) to[v] += load(bias_ + at + v * kWidth);
  }

  // Prefetches the same elements of the row below.
  INLINE void ask_for_next(int at, int count) const {
    prefetch_floats(row_ + round_up(width_, kUnit) + at, count);
  }

 private:
  const float* row_;
  const float* weights_;
  const float* bias_;
  int width_;
  float mean_ = 0, scale_ = 1;
};

template <class Body>
INLINE void for_each_row(Workspace& work, int rows, const Body& body) {
  constexpr int kRowsPerTask = 8;
  work.pool.run(ceil_div(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row)
      body(row);
  });
}

inline void elementwise(Workspace& work, Rows in, const ElementwiseOptions& options,
                        Rows multiplier, Rows residual, Rows out) {
  const int size = in.width / options.groups;
  const bool only_normalizes = options.groups == 1 && options.activation == Activation::kNone &&
                               options.scale == 1 && !multiplier.data && !residual.data;
  if (only_normalizes && size % kUnit == 0) {
    return for_each_row(work, in.count, [&](int row) {
      const NormedRow normed(in[row], size, options.norm);
      float* to = out[row];
      for (int at = 0; at < size; at += kUnit) {
        Vec x[kUnit / kWidth];
        normed.ask_for_next(at, kUnit);
        normed.read(at, x);
        UNROLL for (int v = 0; v < kUnit / kWidth; ++v) store(to + at + v * kWidth, x[v]);
      }
    });
  }
  for_each_row(work, in.count, [&](int row) {
    for (int first = 0; first < in.width; first += size) {
      const NormedRow normed(in[row] + first, size, options.norm, first);
      for (int at = 0; at < size; at += kWidth) {
        Vec x[] = {normed[at]};
        activate(x, options.activation);
        if (multiplier.width == 1) *x *= *multiplier[row];
        if (multiplier.width > 1) *x *= load_within(multiplier[row] + first, at, size);
        *x *= options.scale;
        if (residual.data) *x += load_within(residual[row] + first, at, size);
        store_within(out[row] + first, at, size, *x);
      }
    }
  });
}
