// A group: 64 neighbouring inputs, which are rotated and quantized together.

constexpr int kGroupVectors = kUnit / kWidth;

// Inputs 0 and 1 of every four are one half of a group, and inputs 2 and 3 the other.
constexpr int kHalfSize = kUnit / 2;

struct Group {
  Vec parts[kGroupVectors];

  template <class Read>
  static INLINE Group from(const Read& read) {
    Group group;
    UNROLL for (int v = 0; v < kGroupVectors; ++v) group.parts[v] = read(v);
    return group;
  }
  static INLINE Group at(const float* values) {
    return from([&](int v) { return load(values + v * kWidth); });
  }
  INLINE Vec operator[](int v) const { return parts[v]; }

  // The Hadamard transform, which spreads an outlier over its group. Twice gives 64 times the
  // start.
  template <int kDistance = 1>
  INLINE Group rotated() const {
    const Group next = from([&](int v) {
      if constexpr (kDistance < kWidth) {
        const WordVec signs = (WordVec)(lane_numbers() & kDistance)
                              << (31 - __builtin_ctz(kDistance));
        return partner<kDistance>(parts[v]) + (Vec)((WordVec)parts[v] ^ signs);
      } else {
        constexpr int kApart = kDistance / kWidth;
        return v & kApart ? parts[v ^ kApart] - parts[v] : parts[v] + parts[v ^ kApart];
      }
    });
    if constexpr (2 * kDistance < kUnit) return next.template rotated<2 * kDistance>();
    return next;
  }

  // Gives each lane the fold of its half, in an order that does not depend on the vector width.
  template <class Combine>
  INLINE Vec fold_halves(const Combine& combine) const {
    Group folded = *this;
    UNROLL for (int count = kGroupVectors / 2; count > 0; count /= 2) {
      UNROLL for (int v = 0; v < count; ++v) folded.parts[v] =
          combine(folded[v], folded[v + count]);
    }
    Vec x = folded[0];
    if constexpr (kWidth > 8) x = combine(x, partner<8 % kWidth>(x));
    if constexpr (kWidth > 4) x = combine(x, partner<4 % kWidth>(x));
    return combine(x, partner<1>(x));
  }
  INLINE Vec sums() const {
    return fold_halves([](Vec a, Vec b) { return a + b; });
  }
  INLINE Vec highest() const {
    return fold_halves([](Vec a, Vec b) { return max(a, b); });
  }
  INLINE Vec lowest() const {
    return fold_halves([](Vec a, Vec b) { return min(a, b); });
  }
  INLINE float peak() const {
    const Vec halves = from([&](int v) {
                         return magnitude(parts[v]);
                       }).fold_halves([](Vec a, Vec b) { return max_bits(a, b); });
    return max_bits(halves, partner<2>(halves))[0];
  }
};

// The factor that takes `peak` to `target`. Next to nothing stays nothing.
INLINE float factor_to(float target, float peak) { return peak > 1e-30f ? target / peak : 0; }

// Rotates a column of weights in place, and returns the largest `measure` of a group, or NaN.
template <class Measure>
INLINE float rotate_column(float* values, int inputs, const Measure& measure) {
  float largest = 0;
  for (int at = 0; at < inputs; at += kUnit) {
    const Group group = Group::at(values + at).rotated();
    UNROLL for (int v = 0; v < kGroupVectors; ++v) store(values + at + v * kWidth, group[v]);
    const float size = measure(group);
    if (size > largest || size != size) largest = size;
  }
  return largest;
}
