// The micro-kernel under linear layers, Q·Kᵀ and P·V.
//
// Lanes run across outputs, and each output adds its products in the order of the inputs. The shape
// of a tile therefore never shows in a result.
//
// The left operand comes in chunks of 16 inputs, a slot for each row. The right operand is in one
// of the formats below. Its `read` takes the address of a pair of inputs, and the bytes from there
// to the second of them if the two do not share a word.

struct F32 {
  static constexpr int kBytes = 4;      // Per element.
  static constexpr int kLaneBytes = 4;  // From one output to the next.
  static constexpr int kSlotBytes = 64;
  static constexpr int kFirst = 0;  // The input of a pair that is added first.
  static INLINE Vec read(const char* pair, int second, int which) {
    return load(pair + which * second);
  }
  static INLINE void narrow(void* to, Vec x) { store(to, x); }
  // Stores a vector of a left operand's slot.
  static INLINE void put_left(char* slot, int part, Vec x) { store(slot + part * sizeof x, x); }
};

struct F16 : F32 {
  static constexpr int kBytes = 2;
  static constexpr int kLaneBytes = 2;
  static INLINE Vec read(const char* pair, int second, int which) {
    return from_half(load<HalfVec>(pair + which * second));
  }
  static INLINE void narrow(void* to, Vec x) { store(to, to_half(x)); }
};

// Two inputs share a word, so that widening is one shift or one mask. Both operands are rounded to
// bfloat16, and the second input of a pair is added first, as dot instructions do it.
struct BF16 {
  static constexpr int kBytes = 2;
  static constexpr int kLaneBytes = 4;
  static constexpr int kSlotBytes = kBfloatDot ? 32 : 64;
  static constexpr int kFirst = 1;
  static INLINE Vec read(const char* pair, int, int which) {
    return (Vec)(which ? load<WordVec>(pair) & 0xffff0000 : load<WordVec>(pair) << 16);
  }
  static INLINE void narrow(void* to, Vec x) { store(to, to_packed_bfloat(flush_small(x))); }
  // `x` must have been through flush_small.
  static INLINE void put_left(char* slot, int part, Vec x) {
    kBfloatDot ? store(slot + part * sizeof(HalfVec), to_packed_bfloat(x))
               : store(slot + part * sizeof x, to_bfloat(x));
  }
};

// Only for pages. The scales are applied outside the tile.
struct I8 : F32 {
  static constexpr int kBytes = 1;
  static constexpr int kLaneBytes = 1;
  static INLINE Vec read(const char* pair, int second, int which) {
    return __builtin_convertvector(load_signed_bytes(pair + which * second), Vec);
  }
  static INLINE void narrow(void* to, Vec x) { store_bytes(to, to_integer(x)); }
};

template <class Element>
constexpr bool kScaled = std::is_same_v<Element, I8>;

template <class Element>
constexpr bool kPaired = std::is_same_v<Element, BF16>;

template <class Element>
INLINE Vec as_operand(Vec x) {
  return kPaired<Element> ? flush_small(x) : x;
}

// Writes a vector of inputs down one output of a right operand that is `outputs` wide.
template <class Element>
INLINE void scatter_inputs(char* to, int outputs, Vec x) {
  char narrow[kWidth * Element::kBytes];
  Element::narrow(narrow, x);
  UNROLL for (int byte = 0; byte < int(sizeof narrow); byte += Element::kLaneBytes) {
    __builtin_memcpy(to + byte * outputs, narrow + byte, Element::kLaneBytes);
  }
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

  // `left` is the first row's input, and `kSlot` the bytes from one row's slot to the next.
  template <class Element, int kSlot, int kOutputs>
  INLINE void add_input(const char* left, const char* const (&right)[kVectors], size_t offset,
                        int which) {
    Vec columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = Element::read(right[v] + offset, kOutputs * Element::kBytes, which);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Vec x = splat(load<float>(left + row * kSlot + which * sizeof(float)));
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(x, columns[v], sums[row][v]);
    }
  }

  // Adds inputs 2 * pair and the next of a chunk, whose right operand is `kOutputs` wide.
  template <class Element, int kSlot, int kOutputs>
  INLINE void add_pair(const char* left, const char* const (&right)[kVectors], size_t chunk,
                       int pair) {
    const size_t offset = chunk + pair * 2 * kOutputs * Element::kBytes;
    if constexpr (kPaired<Element> && kBfloatDot) {
      WordVec columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load<WordVec>(right[v] + offset);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const WordVec x = splat_word(left + row * kSlot + pair * 4);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
            dot_bfloats(columns[v], x, sums[row][v]);
      }
    } else {
      add_input<Element, kSlot, kOutputs>(left + pair * 8, right, offset, Element::kFirst);
      add_input<Element, kSlot, kOutputs>(left + pair * 8, right, offset, 1 - Element::kFirst);
    }
  }

  // Calls fetch(pair) once for each pair of inputs, to spread prefetches out.
  template <class Element, int kSlot, int kOutputs, class Fetch>
  INLINE void add_chunk(const char* left, const char* const (&right)[kVectors], size_t chunk,
                        const Fetch& fetch) {
    ECHOIC_PRAGMA(GCC unroll 2) for (int pair = 0; pair < kLanes / 2; ++pair) {
      fetch(pair);
      add_pair<Element, kSlot, kOutputs>(left, right, chunk, pair);
    }
  }
};

// A vector of elements that lie side by side, as in a checkpoint.
template <class Element>
INLINE Vec read_plain(const char* from) {
  if constexpr (std::is_same_v<Element, BF16>) {
    return (Vec)(__builtin_convertvector(load<HalfVec>(from), WordVec) << 16);
  } else {
    return Element::read(from, 0, 0);
  }
}

// Calls body(Element{}) for a floating-point format.
template <class Body>
INLINE void with_element(Format format, const Body& body) {
  format == Format::kF32 ? body(F32{}) : format == Format::kF16 ? body(F16{}) : body(BF16{});
}
