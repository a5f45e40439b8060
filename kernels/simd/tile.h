// The micro-kernel under linear layers, Q·Kᵀ and P·V.
//
// Lanes run across outputs, and each output adds its products in the order of the inputs. The shape
// of a tile therefore never shows in a result.
//
// The left operand comes in chunks of 16 inputs, [row][16]. The right operand comes in panels of 16
// outputs, where a chunk is [input][16] in one of the formats below.

struct F32 {
  static constexpr int kBytes = 4;      // Per element.
  static constexpr int kLaneBytes = 4;  // From one output to the next.
  static INLINE Vec read(const char* chunk, int input) { return load(chunk + input * 64); }
  static INLINE void write(char* chunk, int input, Vec x) { store(chunk + input * 64, x); }
};

struct F16 {
  static constexpr int kBytes = 2;
  static constexpr int kLaneBytes = 2;
  static INLINE Vec read(const char* chunk, int input) {
    return from_half(load<HalfVec>(chunk + input * 32));
  }
  static INLINE void write(char* chunk, int input, Vec x) { store(chunk + input * 32, to_half(x)); }
};

// Two inputs share a word, so that widening is one shift or one mask.
struct BF16 {
  static constexpr int kBytes = 2;
  static constexpr int kLaneBytes = 4;
  static INLINE Vec read(const char* chunk, int input) {
    const WordVec pair = load<WordVec>(chunk + input / 2 * 64);
    return (Vec)(input % 2 ? pair & 0xffff0000 : pair << 16);
  }
};

template <class Element>
constexpr int kChunkBytes = kLanes * kLanes * Element::kBytes;

// Where vector `index` of a run of outputs starts, given the distance between panels.
template <class Element>
INLINE size_t vector_offset(int index, size_t panel_bytes) {
  return index / kParts * panel_bytes + index % kParts * kWidth * Element::kLaneBytes;
}

// The widest tile of `rows` rows whose sums stay in registers.
constexpr int tile_vectors(int rows, int sums = kAccumulators) {
  int vectors = std::min(kUnit / kWidth, 8);
  while (vectors > 1 && vectors * rows > sums) vectors /= 2;
  return vectors;
}

// Calls body(std::integral_constant<int, rows>), for 1 <= rows <= kMost.
template <int kMost, class Body>
INLINE void with_rows(int rows, const Body& body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Cuts rows into tiles of nearly equal height.
struct RowTiles {
  INLINE RowTiles(int rows, int most)
      : rows(rows), height(ceil_div(rows, ceil_div(rows, most))), count(ceil_div(rows, height)) {}
  INLINE int first(int tile) const { return tile * height; }
  INLINE int size(int tile) const { return std::min(height, rows - tile * height); }
  int rows, height, count;
};

template <int kRows, int kVectors>
struct Tile {
  Vec sums[kRows][kVectors];

  INLINE void clear() {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = Vec{};
    }
  }

  INLINE void load_from(const float* from, int stride) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
          load(from + row * stride + v * kWidth);
    }
  }

  INLINE void store_to(float* to, int stride) const {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(to + row * stride + v * kWidth, sums[row][v]);
    }
  }

  template <class Element>
  INLINE void add_input(const float* left, const char* const (&right)[kVectors], size_t offset,
                        int input) {
    Vec columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = Element::read(right[v] + offset, input);
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Vec x = splat(left[row * kLanes + input]);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(x, columns[v], sums[row][v]);
    }
  }

  // Adds one chunk. Calls fetch(offset) once for each pair of inputs, to spread prefetches out.
  template <class Element, class Fetch>
  INLINE void add_chunk(const float* left, const char* const (&right)[kVectors], size_t offset,
                        const Fetch& fetch) {
    ECHOIC_PRAGMA(GCC unroll 2) for (int pair = 0; pair < kLanes / 2; ++pair) {
      const size_t at = offset + pair * 2 * kLanes * Element::kBytes;
      fetch(at);
      add_input<Element>(left + pair * 2, right, at, 0);
      add_input<Element>(left + pair * 2, right, at, 1);
    }
  }
};

// A vector of elements that lie side by side, as in a checkpoint.
template <class Element>
INLINE Vec read_plain(const char* from) {
  if constexpr (std::is_same_v<Element, BF16>) {
    return (Vec)(__builtin_convertvector(load<HalfVec>(from), WordVec) << 16);
  } else {
    return Element::read(from, 0);
  }
}

// Calls body(Element{}) for a floating-point format.
template <class Body>
INLINE void with_element(Format format, const Body& body) {
  format == Format::kF32 ? body(F32{}) : format == Format::kF16 ? body(F16{}) : body(BF16{});
}
