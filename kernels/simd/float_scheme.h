// Weights in fp32, fp16 or bf16, times activations in fp32.

// Asks for the next four panels a little at a time, in four streams.
struct Lookahead {
  const char* at;
  size_t panel_bytes;
  int step;

  INLINE void advance() {
    UNROLL for (int panel = 0; panel < 4; ++panel) prefetch(at + panel * panel_bytes);
    at += step;
  }
};

template <class Element>
struct FloatScheme {
  static constexpr int kStretch = 640;
  static constexpr int kBandRows = 176;
  static constexpr int kWideVectors = tile_vectors(kTileRows);
  static constexpr int kSpareFloats = kStretch * kWideVectors * kWidth;
  // From this many tiles on, widening the weights once costs less than doing it in every tile.
  static constexpr int kWidenFrom = 4;

  static INLINE int tile_rows(int) { return kTileRows; }
  static INLINE size_t left_bytes(int rows, int inputs) { return sizeof(float) * rows * inputs; }
  static INLINE size_t right_offset(int input) { return size_t(input) * kLanes * Element::kBytes; }

  static INLINE void prepare(const NormedRow& x, const Matrix& matrix, int row, int rows,
                             char* tile) {
    float* to = reinterpret_cast<float*>(tile) + row * kLanes;
    for (int at = 0; at < matrix.padded_inputs; at += kLanes, to += rows * kLanes) {
      UNROLL for (int part = 0; part < kParts; ++part)
          store(to + part * kWidth, x[at + part * kWidth]);
    }
  }

  template <class Stored, int kRows, int kVectors>
  static NOINLINE void multiply_tile(const Product& product, int tile, const char* weights,
                                     size_t panel_bytes, int column, Lookahead& lookahead) {
    const int index = tile - product.first_tile;
    const float* left =
        reinterpret_cast<const float*>(product.left + index * product.left_tile_bytes) +
        product.first_input * kRows;
    float* sums = product.sums + index * product.tiles.height * kUnit + column;
    const char* right[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) right[v] =
        weights + vector_offset<Stored>(v, panel_bytes);
    Tile<kRows, kVectors> registers;
    product.first_input > 0 ? registers.load_from(sums, kUnit) : registers.clear();
    Lookahead ahead = lookahead;
    const size_t end = size_t(product.end_input - product.first_input) * kLanes * Stored::kBytes;
    for (size_t offset = 0; offset < end; offset += kChunkBytes<Stored>, left += kRows * kLanes) {
      if constexpr (kRows * kVectors > kAccumulators / 2 && Element::kBytes == 2 &&
                    Stored::kBytes == 4) {
        ahead.advance();
        registers.template add_chunk<Stored>(left, right, offset, [](size_t) {});
      } else {
        registers.template add_chunk<Stored>(left, right, offset, [&](size_t) { ahead.advance(); });
      }
    }
    lookahead = ahead;
    registers.store_to(sums, kUnit);
  }

  static void multiply(const Product& product) {
    const int tiles = product.end_tile - product.first_tile;
    const int inputs = product.end_input - product.first_input;
    const char* weights = product.right + right_offset(product.first_input);
    constexpr int kPairBytes = 2 * kLanes * Element::kBytes;
    if (Element::kBytes == 4 || tiles < kWidenFrom) {
      const int passes = tiles * kUnit / kWidth / tile_vectors(product.tiles.height);
      Lookahead ahead{product.upcoming, product.panel_bytes,
                      std::min(64, ceil_div(kPairBytes, passes))};
      for (int tile = product.first_tile; tile < product.end_tile; ++tile) {
        with_rows<kTileRows>(product.tiles.size(tile), [&](auto rows) {
          constexpr int kVectors = tile_vectors(rows);
          for (int v = 0; v < kUnit / kWidth; v += kVectors) {
            multiply_tile<Element, rows, kVectors>(
                product, tile, weights + vector_offset<Element>(v, product.panel_bytes),
                product.panel_bytes, v * kWidth, ahead);
          }
        });
      }
      return;
    }
    const int passes = tiles * kUnit / kWidth / kWideVectors;
    Lookahead ahead{product.upcoming, product.panel_bytes, ceil_div(kChunkBytes<Element>, passes)};
    char* wide = reinterpret_cast<char*>(product.spare);
    const size_t wide_panel_bytes = size_t(inputs) * kLanes * sizeof(float);
    for (int first = 0; first < kUnit / kWidth; first += kWideVectors) {
      for (int v = 0; v < kWideVectors; ++v) {
        const char* from = weights + vector_offset<Element>(first + v, product.panel_bytes);
        char* to = wide + vector_offset<F32>(v, wide_panel_bytes);
        for (int input = 0; input < inputs; input += 2, from += kPairBytes, to += 128) {
          F32::write(to, 0, Element::read(from, 0));
          F32::write(to, 1, Element::read(from, 1));
        }
      }
      for (int tile = product.first_tile; tile < product.end_tile; ++tile) {
        with_rows<kTileRows>(product.tiles.size(tile), [&](auto rows) {
          multiply_tile<F32, rows, kWideVectors>(product, tile, wide, wide_panel_bytes,
                                                 first * kWidth, ahead);
        });
      }
    }
  }

  // `values` is one output's weights, padded with zeros.
  static void pack_column(float* values, const Matrix& matrix, int column) {
    char* to = matrix.panel(column / kLanes) + column % kLanes * Element::kLaneBytes;
    for (int at = 0; at < matrix.padded_inputs; at += kWidth) {
      const Vec x = load(values + at);
      if constexpr (std::is_same_v<Element, F32>) {
        UNROLL for (int lane = 0; lane < kWidth; ++lane) store(to + (at + lane) * 64, x[lane]);
      } else {
        uint16_t narrow[kWidth];
        store(narrow, std::is_same_v<Element, F16>
                          ? to_half(x)
                          : __builtin_convertvector(to_bfloat(x) >> 16, HalfVec));
        UNROLL for (int lane = 0; lane < kWidth; lane += Element::kLaneBytes / 2) {
          __builtin_memcpy(to + (at + lane) * 32, narrow + lane, Element::kLaneBytes);
        }
      }
    }
  }

  static void unpack_column(const Matrix& matrix, int column, float* values) {
    const char* from = matrix.panel(column / kLanes) + column % kLanes * Element::kLaneBytes;
    for (int at = 0; at < matrix.padded_inputs; at += kWidth) {
      char stored[kWidth * Element::kBytes];
      UNROLL for (int byte = 0; byte < int(sizeof stored); byte += Element::kLaneBytes) {
        __builtin_memcpy(stored + byte, from + (at * Element::kBytes + byte) * kLanes,
                         Element::kLaneBytes);
      }
      store(values + at, read_plain<Element>(stored));
    }
  }
};
