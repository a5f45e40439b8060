// Weights in 8 or 4 bits, times activations in 8.
//
// Both are rotated group by group. A column of weights has one scale, and a row of activations has
// one for each span of four groups. A span's product is an exact integer, whichever instructions
// compute it, and the spans are added in order.

// What the two schemes share. `Scheme` supplies a tile's integer products for one group.
template <class Scheme, bool kShorts>
struct IntegerScheme {
  static constexpr int kRows = kByteDot ? kTileRows : kAccumulators * 5 / 12;
  static constexpr int kSpan = 4 * kUnit;
  static constexpr int kStretch = kShorts ? 1024 : 2048, kStretchUnit = kSpan;
  static constexpr int kBandRows = 176;
  static constexpr int kSpareFloats = 0;
  // A row's group is its values, as bytes or as shorts, then its span's scale, then sums of values.
  static constexpr int kScaleAt = kShorts ? 2 * kUnit : kUnit, kSumsAt = kScaleAt + 4;
  static constexpr int kLeftGroupBytes = kSumsAt + 4;

  static INLINE void prepare(const NormedRow& x, int inputs, int row, int rows, char* tile) {
    const int stride = rows * kLeftGroupBytes;
    for (int first = 0; first < inputs; first += kSpan) {
      char* to = tile + first / kUnit * stride + row * kLeftGroupBytes;
      const int count = std::min(kSpan, inputs - first) / kUnit;
      Group groups[kSpan / kUnit], peaks{};
      for (int index = 0; index < count; ++index) {
        x.ask_for_next(first + index * kUnit, kUnit);
        Group group;
        x.read(first + index * kUnit, group.parts);
        groups[index] = group = group.rotated();
        peaks = Group::from([&](int v) { return max_bits(peaks[v], magnitude(group[v])); });
      }
      const float peak = peaks.peak(), factor = factor_to(127, peak);
      store(to + kScaleAt, peak * (1.f / 127));
      for (int index = 0; index < count; ++index) {
        groups[index] = Group::from([&](int v) { return nearest(groups[index][v] * factor); });
        UNROLL for (int v = 0; v < kGroupVectors; ++v)
            put_integers<kShorts>(to + index * stride, v, groups[index][v]);
      }
      Scheme::put_sums(groups, count, to + kSumsAt, stride);
    }
  }

  template <int kHeight, int kVectors, bool kMany>
  static NOINLINE void multiply_tile(const Product& product, int tile, int column,
                                     Lookahead& lookahead) {
    constexpr int kLeftBytes = kHeight * kLeftGroupBytes, kRightBytes = Scheme::kLines * kLineBytes;
    const char* left = product.left_of(tile) + product.first_input / kUnit * kLeftBytes;
    const char* right = product.right + column * 4;
    float* sums = product.sums_of(tile) + column;
    Lookahead ahead = lookahead;
    for (int first = product.first_input; first < product.end_input; first += kSpan) {
      const char* span = left;
      const char* end = left + std::min(kSpan, product.end_input - first) / kUnit * kLeftBytes;
      WordVec products[kHeight][kVectors];
      across<kHeight, kVectors>(span + kSumsAt, [&](int row, int v, WordVec word) {
        products[row][v] = Scheme::start(word);
      });
      do {
        if (kMany) ahead.advance();
        Scheme::add_group(products, left, right, [&] {
          if (!kMany) ahead.advance();
        });
        right += kRightBytes;
      } while ((left += kLeftBytes) < end);
      const auto add_to = [&](auto earlier) {
        across<kHeight, kVectors>(span + kScaleAt, [&](int row, int v, WordVec scale) {
          float* sum = sums + row * kUnit + v * kWidth;
          store(sum, fma(__builtin_convertvector((IntVec)products[row][v], Vec), (Vec)scale,
                         earlier(sum)));
        });
      };
      first == 0 ? add_to([](float*) { return Vec{}; })
                 : add_to([](float* sum) { return load(sum); });
      // Otherwise the compiler keeps the sums in registers, and spills the products.
      asm volatile("" ::: "memory");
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

  // One sum for the span, which takes the 128 off again.
  static INLINE void put_sums(const Group* groups, int count, char* to, int) {
    Group total = groups[0];
    for (int index = 1; index < count; ++index)
      total = Group::from([&](int v) { return total[v] + groups[index][v]; });
    const WordVec halves = to_integer(total.sums());
    store(to, (halves[0] + halves[2]) * uint32_t(kDotBias - 128));
  }
  static INLINE WordVec start(WordVec sums) { return sums; }

  template <int kHeight, int kVectors, class Fetch>
  static INLINE void add_group(WordVec (&products)[kHeight][kVectors], const char* left,
                               const char* right, const Fetch& fetch) {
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
          products[row][v] = dot_shorts(weights[v], x, products[row][v]);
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

  // A short for each half of each group, to multiply its offset by.
  static INLINE void put_sums(const Group* groups, int count, char* to, int stride) {
    for (int index = 0; index < count; ++index) {
      const WordVec halves = to_integer(groups[index].sums());
      store(to + index * stride, (halves[0] & 0xffff) | halves[2] << 16);
    }
  }
  static INLINE WordVec start(WordVec) { return WordVec{}; }

  template <int kHeight, int kVectors, class Fetch>
  static INLINE void add_group(WordVec (&products)[kHeight][kVectors], const char* left,
                               const char* right, const Fetch& fetch) {
    using Shorts = UnsignedShortVec;
    const auto steps = [&](int v) { return load<Shorts>(right + v * sizeof(Vec)) & 31; };
    const auto offsets = [&](int v) {
      return (Shorts)(load<ShortVec>(right + v * sizeof(Vec)) >> 5);
    };
    // Without a byte dot, a half is summed in a short. Levels counted from 8 keep it in range.
    WordVec halves[kHeight][kVectors];
    fetch();
    across<kHeight, kVectors>(left + kSumsAt, [&](int row, int v, WordVec sums) {
      if constexpr (kByteDot) {
        products[row][v] = dot_shorts((WordVec)(offsets(v) + kDotBias), sums, products[row][v]);
      } else {
        halves[row][v] = (WordVec)(Shorts{} - ((Shorts)sums << 3));
      }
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
              WordVec& sum = kByteDot ? products[row][v] : halves[row][v];
              sum = kByteDot ? dot_bytes(weights[v], x, sum)
                             : pinned((WordVec)((Shorts)sum + add_byte_products(weights[v], x)));
            });
      }
    }
    if constexpr (!kByteDot) {
      across<kHeight, kVectors>(left + kSumsAt, [&](int row, int v, WordVec sums) {
        products[row][v] += add_short_products(halves[row][v], (WordVec)steps(v)) +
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
