// The weights of a quantized file, as they are stored, times activations in 8 bits.
//
// A row of activations has a scale for each run of 32 inputs. A group's product, of the levels less
// their center, is an exact integer. It is scaled and added to the sum, and then so is the offset's
// share, group after group.

// A row's run: its values, its scale, and two words for each group.
template <class Type>
struct LeftRun {
  static constexpr bool kShorts = Type::kLarge && !kByteDot;      // Its values are shorts.
  static constexpr bool kShortSums = !Type::kLarge && !kByteDot;  // Products are summed in shorts.
  static constexpr int kGroups = kRun / Type::kGroup;
  static constexpr int kScaleAt = kShorts ? 2 * kRun : kRun;
  static constexpr int kStartsAt = kScaleAt + 4;           // What takes the center off a product.
  static constexpr int kSumsAt = kStartsAt + 4 * kGroups;  // The values' sums, times the scale.
  static constexpr int kBytes = kSumsAt + Type::kOffsets * 4 * kGroups;
};

// Folds vectors into lane 0 for the first two of each four inputs, and lane 2 for the others.
template <int kCount, class Combine>
INLINE Vec fold_pairs(const Vec* parts, const Combine& combine) {
  Vec x = parts[0];
  UNROLL for (int v = 1; v < kCount; ++v) x = combine(x, parts[v]);
  if constexpr (kWidth > 8) x = combine(x, partner<8 % kWidth>(x));
  if constexpr (kWidth > 4) x = combine(x, partner<4 % kWidth>(x));
  return combine(x, partner<1>(x));
}

template <class Plain>
NOINLINE void prepare_runs(const NormedRow& x, int inputs, int center, int stride, char* to) {
  using Left = LeftRun<Plain>;
  constexpr int kVectors = kRun / kWidth, kGroupParts = Plain::kGroup / kWidth;
  for (int first = 0; first < inputs; first += kRun, to += stride) {
    x.ask_for_next(first, kRun);
    Vec values[kVectors], sizes[kVectors];
    x.read(first, values);
    UNROLL for (int v = 0; v < kVectors; ++v) sizes[v] = magnitude(values[v]);
    const Vec peaks = fold_pairs<kVectors>(sizes, [](Vec a, Vec b) { return max_bits(a, b); });
    const float peak = max_bits(peaks, partner<2>(peaks))[0];
    const float factor = factor_to(127, peak), scale = peak * (1.f / 127);
    store(to + Left::kScaleAt, scale);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = nearest(values[v] * factor);
      put_integers<Left::kShorts>(to, v, values[v]);
    }
    UNROLL for (int group = 0; group < Left::kGroups; ++group) {
      const Vec sums =
          fold_pairs<kGroupParts>(values + group * kGroupParts, [](Vec a, Vec b) { return a + b; });
      const WordVec starts = to_integer(sums) * uint32_t(kDotBias - center);
      store(to + Left::kStartsAt + 4 * group,
            Left::kShortSums ? (starts[0] & 0xffff) | starts[2] << 16 : starts[0] + starts[2]);
      if (Plain::kOffsets) store(to + Left::kSumsAt + 4 * group, (sums[0] + sums[2]) * scale);
    }
  }
}

// The offset of a weight whose level is counted from the center.
template <class Type>
INLINE Vec centered_offset(Run run, int group, Vec scale) {
  const Vec offset = Type::offset(run, group);
  return Type::kCenter ? fma(scale, splat(Type::kCenter), offset) : offset;
}

template <class Type>
INLINE Run run_at(const char* weights, unsigned input, int column) {
  return {weights + input / Type::kInputs * Type::kBytes * kUnit, column,
          int(input % Type::kInputs / kRun)};
}

// Asks for `step` bytes at a time.
struct Stream {
  const char* at;
  int step;

  INLINE void advance(int steps = 1) {
    for (int byte = 0; byte < steps * step; byte += 64) prefetch(at + byte);
    at += steps * step;
  }
};

// Adds the products of one line to a tile. `left` is the first row's run.
template <class Type, int kHeight, int kVectors>
INLINE void add_line(WordVec (&products)[kHeight][kVectors], const char* left, Run run, int line) {
  using Left = LeftRun<Type>;
  UNROLL for (int odd = 0; odd <= int(Left::kShorts); ++odd) {
    WordVec weights[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const WordVec bytes = Type::levels({run.block, run.column + v * kWidth, run.index}, line);
      weights[v] = !Left::kShorts ? bytes
                   : odd          ? (WordVec)((UnsignedShortVec)bytes >> 8)
                                  : bytes & 0x00ff00ff;
    }
    UNROLL for (int row = 0; row < kHeight; ++row) {
      const WordVec x = splat_word(left + row * Left::kBytes + (line << Left::kShorts | odd) * 4);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        WordVec& sum = products[row][v];
        if constexpr (Left::kShortSums) {
          sum = pinned((WordVec)((UnsignedShortVec)sum + add_byte_products(weights[v], x)));
        } else {
          sum = Left::kShorts ? dot_shorts(weights[v], x, sum) : dot_bytes(weights[v], x, sum);
        }
      }
    }
  }
}

constexpr int kFetchLines = 2;  // A tile advances its stream once in so many.

template <class Type, int kHeight, int kVectors>
NOINLINE void multiply_runs(const Product& product, int tile, const char* weights, int column,
                            Stream& stream) {
  using Left = LeftRun<Type>;
  constexpr int kLines = Type::kGroup / 4;
  const char* left = product.left_of(tile) + product.first_input / kRun * kHeight * Left::kBytes;
  float* sums = product.sums_of(tile) + column;
  for (int index = 0; index < kHeight * kVectors && product.first_input == 0; ++index)
    store(sums + index / kVectors * kUnit + index % kVectors * kWidth, Vec{});
  Stream ahead = stream;
  for (int input = 0, end = product.end_input - product.first_input; input < end; input += kRun) {
    const Run run = run_at<Type>(weights, input, column);
    UNROLL for (int group = 0; group < Left::kGroups; ++group) {
      WordVec products[kHeight][kVectors];
      UNROLL for (int row = 0; row < kHeight; ++row) {
        const WordVec start = splat_word(left + row * Left::kBytes + Left::kStartsAt + 4 * group);
        UNROLL for (int v = 0; v < kVectors; ++v) products[row][v] = start;
      }
      if constexpr (kWidth == 8 && Left::kShortSums) {
        ahead.advance(kLines / kFetchLines);
        UNROLL for (int line = group * kLines; line < (group + 1) * kLines; ++line) {
          add_line<Type>(products, left, run, line);
          asm volatile("" ::: "memory");  // Later lines' loads would crowd the 16 registers.
        }
      } else {
        ECHOIC_PRAGMA(GCC unroll 1)
        for (unsigned pair = group * kLines / 2; pair < (group + 1u) * kLines / 2; ++pair) {
          ahead.advance();
          UNROLL for (int line = 0; line < 2; ++line)
              add_line<Type>(products, left, run, 2 * pair + line);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Run own{run.block, column + v * kWidth, run.index};
        const Vec scale = Type::scale(own, group);
        const Vec offset = Type::kOffsets ? centered_offset<Type>(own, group, scale) : Vec{};
        UNROLL for (int row = 0; row < kHeight; ++row) {
          const char* x = left + row * Left::kBytes;
          float* at = sums + row * kUnit + v * kWidth;
          WordVec whole = products[row][v];
          if (Left::kShortSums) whole = add_short_products(whole, WordVec{} + 0x00010001);
          Vec sum = fma(as_float(whole), scale * load<float>(x + Left::kScaleAt), load(at));
          if (Type::kOffsets)
            sum = fma(offset, splat(load<float>(x + Left::kSumsAt + 4 * group)), sum);
          store(at, sum);
        }
      }
      // Otherwise the compiler keeps the sums in registers, and spills the products.
      asm volatile("" ::: "memory");
    }
    left += kHeight * Left::kBytes;
  }
  stream = ahead;
}

constexpr int kBlockRows = kByteDot ? 6 : std::min(6, kAccumulators * 5 / 12);

template <class Type, int kMostRows>
NOINLINE void multiply_tiles(const Product& product, const char* weights, const char* upcoming,
                             int stored_run_bytes) {
  Stream ahead{upcoming, ceil_div(stored_run_bytes * kFetchLines / kRunLines, product.passes())};
  product.for_each_pass<kMostRows>([&](auto rows, int tile, int v) {
    multiply_runs<Type, rows, tile_vectors(rows)>(product, tile, weights, v * kWidth, ahead);
  });
}

template <class Type>
struct BlockScheme {
  using Plain = Unpacked<Type::kGroup, Type::kOffsets, Type::kLarge && !kByteDot>;
  static constexpr int kRows = kBlockRows;
  static constexpr int kStretch = 256, kStretchUnit = 256;
  static constexpr int kBandRows = 176;
  static constexpr int kLeftGroupBytes = kUnit / kRun * LeftRun<Type>::kBytes;
  static constexpr int kSpareFloats = kStretch / kRun * Plain::kBytes * kUnit / 4;
  static constexpr int kRunBytes = Type::kBytes * kUnit * kRun / Type::kInputs;
  // With more rows, the levels are unpacked once, for kernels that all types share.
  // Each height is a kernel to compile, so only the commonest types have more than one.
  static constexpr bool kIsCommon = Type::kFormat == Format::kQ4_K ||
                                    Type::kFormat == Format::kQ6_K ||
                                    Type::kFormat == Format::kQ8_0;
  // These limits were measured with AVX2 and with AVX-512 VNNI.
  static constexpr int kFusedRows = kIsCommon && kWidth == (kByteDot ? 16 : 8) ? kRows : 1;
  static constexpr int kFusedTiles = kFusedRows == 1                  ? 1
                                     : kWidth == 8                    ? 4
                                     : Type::kFormat == Format::kQ8_0 ? 3
                                                                      : 1;

  static INLINE void prepare(const NormedRow& x, int inputs, int row, int rows, char* tile) {
    constexpr int kBytes = LeftRun<Type>::kBytes;
    prepare_runs<Plain>(x, inputs, Type::kCenter, rows * kBytes, tile + row * kBytes);
  }

  static void multiply(const Product& product) {
    if (product.tiles.rows <= kFusedRows * kFusedTiles)
      return multiply_tiles<Type, kFusedRows>(product, product.right, product.upcoming, kRunBytes);
    char* spare = reinterpret_cast<char*>(product.spare);
    // Unpacking takes about as long as a pass, and the memory must not be idle meanwhile.
    const int early = kRunBytes / (product.passes() + 1) / 64 * 64;
    Stream ahead{product.upcoming, early};
    for (int input = 0; input < product.end_input - product.first_input; input += kRun) {
      ahead.advance();
      for (int column = 0; column < kUnit; column += kWidth) {
        const Run run = run_at<Type>(product.right, input, column);
        char* to = spare + input / kRun * Plain::kBytes * kUnit + 4 * column;
        UNROLL for (int line = 0; line < kRunLines; ++line)
            store(to + 4 * line * kUnit, Type::levels(run, line));
        UNROLL for (int group = 0; group < kRun / Type::kGroup; ++group) {
          const Vec scale = Type::scale(run, group);
          store(to + (kRun + 4 * group) * kUnit, scale);
          if (Type::kOffsets)
            store(to + (Plain::kOffsetsAt + 4 * group) * kUnit,
                  centered_offset<Type>(run, group, scale));
        }
      }
    }
    multiply_tiles<Plain, kRows>(product, spare, ahead.at, kRunBytes - early);
  }

  static void unpack_column(const Matrix& matrix, int column, float* values) {
    const int lane = column % kWidth;
    for (int input = 0; input < matrix.padded_inputs; input += Type::kGroup) {
      const Run run = run_at<Type>(matrix.unit(column / kUnit), input, column % kUnit - lane);
      const int group = input % kRun / Type::kGroup;
      const float scale = Type::scale(run, group)[lane];
      const float offset = Type::kOffsets ? Type::offset(run, group)[lane] : 0;
      for (int at = input; at < input + Type::kGroup; at += 4) {
        const uint32_t levels = Type::levels(run, at % kRun / 4)[lane];
        for (int byte = 0; byte < 4; ++byte) {
          const int level = levels >> 8 * byte & 255;
          values[at + byte] =
              Type::kOffsets ? level * scale + offset : (level - Type::kCenter) * scale;
        }
      }
    }
  }
};

// 8-bit floats have no common integer grid. A stretch is decoded, and multiplied in fp32.
struct Fp8Scheme : FloatScheme<F32> {
  using Type = BlockType<Format::kFP8, 32, 0, false>;
  static constexpr int kStretch = 128, kSpareFloats = kStretch * kUnit;

  // An E4M3 number's bits, moved into an fp16, are that number over 256.
  static INLINE Vec weights(const char* unit, int input, int column) {
    using Shorts = int16_t __attribute__((vector_size(kWidth * 2)));
    const Run run = run_at<Type>(unit, input, column);
    const HalfVec pair = run.field<HalfVec>(4 + (input % Type::kInputs & ~1));
    const HalfVec half = (HalfVec)((Shorts)(input % 2 ? pair : pair << 8) >> 1) & 0xbf80;
    return from_half(half) * (run.field<Vec>(0) * 256);
  }

  static void multiply(const Product& product) {
    Stream ahead{product.upcoming, 2 * Type::kBytes};
    for (int input = 0; input < product.end_input - product.first_input; input += 2) {
      ahead.advance();
      UNROLL for (int at = 0; at < 2 * kUnit; at += kWidth) {
        store(product.spare + input * kUnit + at,
              weights(product.right, (input & ~1) + at / kUnit, at % kUnit));
      }
    }
    Product decoded = product;
    decoded.right = decoded.upcoming = reinterpret_cast<const char*>(product.spare);
    FloatScheme<F32>::multiply(decoded);
  }

  static void unpack_column(const Matrix& matrix, int column, float* values) {
    const int lane = column % kWidth;
    for (int input = 0; input < matrix.padded_inputs; ++input)
      values[input] = weights(matrix.unit(column / kUnit), input, column % kUnit - lane)[lane];
  }
};
