// Weights in fp32, fp16 or bf16. A unit is [input][column], or in bf16 [input / 2][column][2].

template <class Element>
struct FloatScheme {
  static constexpr bool kDots = kPaired<Element> && kBfloatDot;
  static constexpr int kRows = kTileRows;
  static constexpr int kStretch = kDots ? 1536 : 640, kStretchUnit = kUnit;
  static constexpr int kBandRows = 176;
  static constexpr int kLeftGroupBytes = kUnit / kLanes * Element::kSlotBytes;
  static constexpr int kWideVectors = tile_vectors(kRows);
  static constexpr int kWideOutputs = kWideVectors * kWidth;
  static constexpr bool kWidens = Element::kBytes == 2 && !kDots;
  static constexpr int kSpareFloats = kWidens ? kStretch * kWideOutputs : 0;
  // From this many tiles on, widening the weights once costs less than doing it in every tile.
  static constexpr int kManyTiles = 4;
  static constexpr int kPairBytes = 2 * kUnit * Element::kBytes,
                       kChunkBytes = kLanes / 2 * kPairBytes;

  struct Widened : F32 {
    static constexpr int kFirst = Element::kFirst;
  };

  static INLINE void prepare(const NormedRow& x, int inputs, int row, int rows, char* tile) {
    char* slot = tile + row * Element::kSlotBytes;
    for (int at = 0; at < inputs; at += kLanes, slot += rows * Element::kSlotBytes) {
      x.ask_for_next(at, kLanes);
      UNROLL for (int part = 0; part < kParts; ++part) {
        Element::put_left(slot, part, as_operand<Element>(x[at + part * kWidth]));
      }
    }
  }

  // `kMany` passes share the lookahead, so that each advances it only once in a chunk.
  template <class Stored, int kOutputs, int kHeight, int kVectors, bool kMany>
  static NOINLINE void multiply_tile(const Product& product, int tile, const char* weights,
                                     int column, Lookahead& lookahead) {
    constexpr int kSlot = Element::kSlotBytes, kChunk = kLanes * kOutputs * Stored::kBytes;
    const char* left = product.left_of(tile) + product.first_input / kLanes * kHeight * kSlot;
    const char* end = weights + (product.end_input - product.first_input) / kLanes * kChunk;
    float* sums = product.sums_of(tile) + column;
    Tile<kHeight, kVectors> registers;
    product.first_input > 0 ? registers.load_from(sums, kUnit) : registers.clear();
    Lookahead ahead = lookahead;
    for (; weights < end; weights += kChunk, left += kHeight * kSlot) {
      const char* right[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) right[v] =
          weights + v * kWidth * Stored::kLaneBytes;
      if (kMany) ahead.advance();
      registers.template add_chunk<Stored, kSlot, kOutputs>(left, right, 0, [&](int) {
        UNROLL for (int byte = 0; byte < kPairBytes && !kMany; byte += kLineBytes) ahead.advance();
      });
    }
    lookahead = ahead;
    registers.store_to(sums, kUnit);
  }

  static void multiply(const Product& product) {
    const bool many = product.end_tile - product.first_tile >= kManyTiles;
    if constexpr (kWidens) {
      if (many) return multiply_widened(product);
    }
    Lookahead ahead = product.lookahead(product.passes(), many ? kChunkBytes : kLineBytes);
    product.for_each_pass<kRows>([&](auto rows, int tile, int v) {
      const char* weights = product.right + v * kWidth * Element::kLaneBytes;
      if constexpr (!kWidens && 2 * rows > kRows) {
        if (many)
          return multiply_tile<Element, kUnit, rows, tile_vectors(rows), true>(
              product, tile, weights, v * kWidth, ahead);
      }
      multiply_tile<Element, kUnit, rows, tile_vectors(rows), false>(product, tile, weights,
                                                                     v * kWidth, ahead);
    });
  }

  static void multiply_widened(const Product& product) {
    const int passes = (product.end_tile - product.first_tile) * kUnit / kWideOutputs;
    Lookahead ahead = product.lookahead(passes, kChunkBytes);
    for (int column = 0; column < kUnit; column += kWideOutputs) {
      const char* weights = product.right + column * Element::kLaneBytes;
      float* to = product.spare;
      for (int input = product.first_input; input < product.end_input;
           input += 2, weights += kPairBytes) {
        UNROLL for (int index = 0; index < 2 * kWideVectors; ++index, to += kWidth) {
          const char* pair = weights + index % kWideVectors * kWidth * Element::kLaneBytes;
          store(to, Element::read(pair, kPairBytes / 2, index / kWideVectors));
        }
      }
      const bool last = column + kWideOutputs == kUnit;
      for (int tile = product.first_tile; tile < product.end_tile; ++tile) {
        if (last) product.begin(tile);
        with_rows<kRows>(product.tiles.size(tile), [&](auto rows) {
          multiply_tile<Widened, kWideOutputs, rows, kWideVectors, true>(
              product, tile, reinterpret_cast<const char*>(product.spare), column, ahead);
        });
        if (last) product.end(tile);
      }
    }
  }

  static INLINE char* column_start(const Matrix& matrix, int column) {
    return matrix.unit(column / kUnit) + column % kUnit * Element::kLaneBytes;
  }

  // `values` is one output's weights, padded with zeros.
  static void pack_column(float* values, Matrix& matrix, int column) {
    char* to = column_start(matrix, column);
    for (int at = 0; at < matrix.padded_inputs; at += kWidth) {
      scatter_inputs<Element>(to + at * kUnit * Element::kBytes, kUnit, load(values + at));
    }
  }

  static void unpack_column(const Matrix& matrix, int column, float* values) {
    const char* from = column_start(matrix, column);
    for (int at = 0; at < matrix.padded_inputs; at += kWidth) {
      char stored[kWidth * Element::kBytes];
      UNROLL for (int byte = 0; byte < int(sizeof stored); byte += Element::kLaneBytes) {
        __builtin_memcpy(stored + byte, from + (at * Element::kBytes + byte) * kUnit,
                         Element::kLaneBytes);
      }
      store(values + at, read_plain<Element>(stored));
    }
  }
};
