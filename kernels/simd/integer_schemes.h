// Weights in 8 or 4 bits, times activations in 8.
//
// Both are rotated group by group. A column of weights has one scale, and a row of activations one
// for each group. A group's product is an exact integer, whichever instructions compute it, and the
// groups are added in order.

// What the two schemes share. `Scheme` supplies a tile's integer products for one group.
template <class Scheme, bool kShorts>
struct IntegerScheme {
  static constexpr int kRows = kByteDot ? kTileRows : kAccumulators * 5 / 12;
  static constexpr int kStretch = kShorts ? 1024 : 2048;
  static constexpr int kBandRows = 176;
  static constexpr int kSpareFloats = 0;
  // A row's group is its values, as bytes or as shorts, then its scale, then the sums of its
  // halves.
  static constexpr int kScaleAt = kShorts ? 2 * kUnit : kUnit, kSumsAt = kScaleAt + 4;
  static constexpr int kLeftGroupBytes = kSumsAt + 4;

  static INLINE void prepare(const NormedRow& x, int inputs, int row, int rows, char* tile) {
    char* to = tile + row * kLeftGroupBytes;
    for (int at = 0; at < inputs; at += kUnit, to += rows * kLeftGroupBytes) {
      const Group group = Group::from([&](int v) { return x[at + v * kWidth]; }).rotated();
      const float peak = group.peak(), factor = factor_to(127, peak);
      const Group rounded = Group::from([&](int v) { return nearest(group[v] * factor); });
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        if constexpr (kShorts) {
          // In the order 0, 2, 1, 3, to meet the even and the odd bytes of a word of weights.
          const Vec swapped = (lane_numbers() + 1) & 2 ? partner<3>(rounded[v]) : rounded[v];
          store(to + v * sizeof(HalfVec), __builtin_convertvector(to_integer(swapped), HalfVec));
        } else {
          store_bytes(to + v * kWidth, to_integer(rounded[v]));
        }
      }
      store(to + kScaleAt, peak * (1.f / 127));
      const WordVec sums = to_integer(rounded.sums());
      store(to + kSumsAt, Scheme::encode_sums(sums[0], sums[2]));
    }
  }

  template <int kHeight, int kVectors, bool kMany>
  static NOINLINE void multiply_tile(const Product& product, int tile, int column,
                                     Lookahead& lookahead) {
    constexpr int kLeftBytes = kHeight * kLeftGroupBytes, kRightBytes = Scheme::kLines * kLineBytes;
    const char* left = product.left_of(tile) + product.first_input / kUnit * kLeftBytes;
    const char* right = product.right + column * 4;
    const char* end = right + (product.end_input - product.first_input) / kUnit * kRightBytes;
    float* sums = product.sums_of(tile) + column;
    if (product.first_input == 0) {
      UNROLL for (int row = 0; row < kHeight; ++row) {
        UNROLL for (int v = 0; v < kVectors; ++v) store(sums + row * kUnit + v * kWidth, Vec{});
      }
    }
    Lookahead ahead = lookahead;
    for (; right < end; right += kRightBytes, left += kLeftBytes) {
      if (kMany) ahead.advance();
      WordVec products[kHeight][kVectors];
      Scheme::multiply_group(products, left, right, [&] {
        if (!kMany) ahead.advance();
      });
      UNROLL for (int row = 0; row < kHeight; ++row) {
        const Vec scale = splat(load<float>(left + row * kLeftGroupBytes + kScaleAt));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* sum = sums + row * kUnit + v * kWidth;
          store(sum, fma(__builtin_convertvector((IntVec)products[row][v], Vec), scale, load(sum)));
        }
      }
      // Otherwise the compiler keeps the sums in registers, and spills the products.
      if (2 * kHeight * kVectors > kAccumulators) asm volatile("" ::: "memory");
    }
    lookahead = ahead;
  }

  static void multiply(const Product& product) {
    const bool many = product.passes() >= Scheme::kLines;
    Lookahead ahead =
        product.lookahead(product.passes(), many ? Scheme::kLines * kLineBytes : kLineBytes);
    product.for_each_pass<kRows>([&](auto rows, int tile, int v) {
      if constexpr (2 * rows > kRows) {
        if (many)
          return multiply_tile<rows, tile_vectors(rows), true>(product, tile, v * kWidth, ahead);
      }
      multiply_tile<rows, tile_vectors(rows), false>(product, tile, v * kWidth, ahead);
    });
  }

  // Calls body(row, v, the row's word at `at` in every lane) over a tile.
  template <int kHeight, int kVectors, class Body>
  static INLINE void across(const char* at, const Body& body) {
    UNROLL for (int row = 0; row < kHeight; ++row) {
      const WordVec word = splat_word(at + row * kLeftGroupBytes);
      UNROLL for (int v = 0; v < kVectors; ++v) body(row, v, word);
    }
  }

  // A column has one word in each line.
  static INLINE char* word_of(const Matrix& matrix, int column, int input, int line) {
    return matrix.unit(column / kUnit) + (input / kUnit * Scheme::kLines + line) * kLineBytes +
           column % kUnit * 4;
  }

  static void unpack_column(const Matrix& matrix, int column, float* values) {
    for (int at = 0; at < matrix.padded_inputs; at += kUnit) {
      for (int input = 0; input < kUnit; ++input)
        values[at + input] = Scheme::weight(word_of(matrix, column, at, 0), input);
      const Group group = Group::at(values + at).rotated();
      UNROLL for (int v = 0; v < kGroupVectors; ++v)
          store(values + at + v * kWidth, group[v] * matrix.scales[column]);
    }
  }
};

// A line holds four inputs, each as a byte of 128 plus the weight.
struct Int8Scheme : IntegerScheme<Int8Scheme, !kByteDot> {
  static constexpr int kLines = kUnit / 4;

  static INLINE uint32_t encode_sums(uint32_t first, uint32_t second) {
    return (first + second) * uint32_t(kDotBias - 128);
  }

  template <int kHeight, int kVectors, class Fetch>
  static INLINE void multiply_group(WordVec (&products)[kHeight][kVectors], const char* left,
                                    const char* right, const Fetch& fetch) {
    across<kHeight, kVectors>(left + kSumsAt,
                              [&](int row, int v, WordVec start) { products[row][v] = start; });
    ECHOIC_PRAGMA(GCC unroll 1) for (int line = 0; line < kLines; ++line) {
      fetch();
      WordVec weights[kVectors];
      const auto read = [&](auto widen) {
        UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
            widen(load<WordVec>(right + line * kLineBytes + v * sizeof(Vec)));
      };
      if constexpr (kByteDot) {
        read([](WordVec bytes) { return bytes; });
        across<kHeight, kVectors>(left + line * 4, [&](int row, int v, WordVec x) {
          products[row][v] = dot_bytes(weights[v], x, products[row][v]);
        });
      } else {
        const auto add = [&](int row, int v, WordVec x) {
          products[row][v] = pinned(products[row][v] + add_short_products(weights[v], x));
        };
        read([](WordVec bytes) { return bytes & 0x00ff00ff; });
        across<kHeight, kVectors>(left + line * 8, add);
        read([](WordVec bytes) { return (WordVec)((UnsignedShortVec)bytes >> 8); });
        across<kHeight, kVectors>(left + line * 8 + 4, add);
      }
    }
  }

  static INLINE int weight(const char* word, int input) {
    return uint8_t(word[input / 4 * kLineBytes + input % 4]) - 128;
  }

  static void pack_column(float* values, Matrix& matrix, int column) {
    const float peak = rotate_column(values, matrix.padded_inputs,
                                     [](const Group& group) { return group.peak(); });
    matrix.scales[column] = peak * (1.f / 127 / kUnit);
    const float factor = factor_to(127, peak);
    char* to = word_of(matrix, column, 0, 0);
    for (int at = 0; at < matrix.padded_inputs; at += kWidth) {
      uint32_t words[kWidth / 4];
      store_bytes(words, to_integer(load(values + at) * factor) + 128);
      UNROLL for (int word = 0; word < kWidth / 4; ++word, to += kLineBytes) store(to, words[word]);
    }
  }
};

// Each half of a group has 16 levels: a weight is level * step + offset, all three being integers.
// The first line has a short for each half, of offset * 32 + step. In each further line, the low
// nibbles are the levels of four inputs, and the high nibbles those of the next four.
struct Int4Scheme : IntegerScheme<Int4Scheme, false> {
  static constexpr int kLines = 1 + kUnit / 8;
  static constexpr int kLargestStep = 17;  // Keeps level * step within a byte.

  static INLINE uint32_t encode_sums(uint32_t first, uint32_t second) {
    return (first & 0xffff) | second << 16;
  }

  template <int kHeight, int kVectors, class Fetch>
  static INLINE void multiply_group(WordVec (&products)[kHeight][kVectors], const char* left,
                                    const char* right, const Fetch& fetch) {
    using Shorts = UnsignedShortVec;
    const auto steps = [&](int v) { return load<Shorts>(right + v * sizeof(Vec)) & 31; };
    const auto offsets = [&](int v) {
      return (Shorts)(load<ShortVec>(right + v * sizeof(Vec)) >> 5);
    };
    fetch();
    across<kHeight, kVectors>(left + kSumsAt, [&](int row, int v, WordVec sums) {
      // Without a byte dot, a half is summed in a short. Levels counted from 8 keep it in range.
      products[row][v] = kByteDot ? add_short_products((WordVec)(offsets(v) + kDotBias), sums)
                                  : (WordVec)(Shorts{} - ((Shorts)sums << 3));
    });
    ECHOIC_PRAGMA(GCC unroll 1) for (int line = 1; line < kLines; ++line) {
      fetch();
      UNROLL for (int nibble = 0; nibble < 2; ++nibble) {
        WordVec weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Shorts levels =
              load<Shorts>(right + line * kLineBytes + v * sizeof(Vec)) >> 4 * nibble & 0x0f0f;
          weights[v] = (WordVec)(kByteDot ? levels * steps(v) : levels);
        }
        across<kHeight, kVectors>(
            left + (line - 1) * 8 + nibble * 4, [&](int row, int v, WordVec x) {
              WordVec& sum = products[row][v];
              sum = kByteDot ? dot_bytes(weights[v], x, sum)
                             : pinned((WordVec)((Shorts)sum + add_byte_products(weights[v], x)));
            });
      }
    }
    if constexpr (!kByteDot) {
      across<kHeight, kVectors>(left + kSumsAt, [&](int row, int v, WordVec sums) {
        products[row][v] = add_short_products(products[row][v], (WordVec)steps(v)) +
                           add_short_products((WordVec)(offsets(v) + (steps(v) << 3)), sums);
      });
    }
  }

  static INLINE int weight(const char* word, int input) {
    const int16_t grid = load<int16_t>(word + (input & 2));
    const int level = uint8_t(word[(1 + input / 8) * kLineBytes + input % 4]) >> (input & 4) & 15;
    return level * (grid & 31) + (grid >> 5);
  }

  static INLINE Group levels_of(const Group& group, Vec step, Vec offset) {
    const Vec inverse = 1 / step;
    return Group::from(
        [&](int v) { return nearest(min(max((group[v] - offset) * inverse, Vec{}), splat(15))); });
  }

  // Tries grids that clip a little more or less, and keeps for each half the one that errs least.
  static INLINE void fit_grid(const Group& group, Vec& best_step, Vec& best_offset) {
    const Vec low = group.lowest(), high = group.highest();
    const Vec covering = nearest((high - low) * (1.f / 15) + 0.25f);
    Vec least = splat(kInfinity);
    for (int narrower = 0; narrower < 3; ++narrower) {
      const Vec step = min(max(covering - float(narrower), splat(1)), splat(kLargestStep));
      UNROLL for (int shift = -1; shift <= 1; ++shift) {
        const Group levels =
            levels_of(group, step, (high + low) * 0.5f + step * (0.3f * shift - 7.5f));
        const Group rest = Group::from([&](int v) { return group[v] - levels[v] * step; });
        const Vec offset = nearest(rest.sums() * (1.f / kHalfSize));
        const Vec error =
            Group::from([&](int v) { return (rest[v] - offset) * (rest[v] - offset); }).sums();
        best_step = error < least ? step : best_step;
        best_offset = error < least ? offset : best_offset;
        least = min(error, least);
      }
    }
  }

  static void pack_column(float* values, Matrix& matrix, int column) {
    const float span = rotate_column(values, matrix.padded_inputs, [](const Group& group) {
      // The second term keeps the offsets within their 11 bits.
      const Vec spans = max(group.highest() - group.lowest(), splat(group.peak() / 2));
      return max(spans, partner<2>(spans))[0];
    });
    matrix.scales[column] = span * (1.f / 255 / kUnit);
    const float factor = factor_to(255, span);
    for (int at = 0; at < matrix.padded_inputs; at += kUnit) {
      const Group group =
          Group::from([&](int v) { return load(values + at + v * kWidth) * factor; });
      Vec step = splat(1), offset{};
      fit_grid(group, step, offset);
      const WordVec grids = to_integer(offset * 32 + step);
      store(word_of(matrix, column, at, 0), (grids[0] & 0xffff) | grids[2] << 16);
      const Group levels = levels_of(group, step, offset);
      uint32_t words[kUnit / 4];
      UNROLL for (int v = 0; v < kGroupVectors; ++v)
          store_bytes(words + v * kWidth / 4, to_integer(levels[v]));
      UNROLL for (int line = 1; line < kLines; ++line) {
        store(word_of(matrix, column, at, line), words[2 * line - 2] | words[2 * line - 1] << 4);
      }
    }
  }
};
