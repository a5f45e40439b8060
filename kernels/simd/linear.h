// Linear layers: cutting the work into tasks, and the fused epilogue. A scheme (FloatScheme, ...)
// says how a row becomes a left operand and how tiles are multiplied.

constexpr int kLineBytes = 4 * kUnit;  // Four cache lines, with a word for each column of a unit.

// Asks for weights before they are needed, a little at a time.
struct Lookahead {
  const char* at;
  int step;

  INLINE void advance() {
    UNROLL for (int byte = 0; byte < kLineBytes; byte += 64) prefetch(at + byte);
    at += step;
  }
};

// One stretch of the inputs, of one unit, for some tiles of rows.
struct Product {
  const char* left;  // The first tile's operand.
  size_t left_tile_bytes;
  RowTiles tiles;
  int first_tile, end_tile;
  const char* right;  // The stretch's weights.
  int first_input, end_input;
  float* sums;  // [row][kUnit]; continued if first_input > 0.
  float* spare;
  const char* upcoming;  // The weights of the next product.

  INLINE const char* left_of(int tile) const {
    return left + (tile - first_tile) * left_tile_bytes;
  }
  INLINE float* sums_of(int tile) const {
    return sums + (tile - first_tile) * tiles.height * kUnit;
  }

  // For `passes` passes over the weights, each of which advances once in `bytes` of them.
  INLINE Lookahead lookahead(int passes, int bytes) const {
    constexpr int kStreamDistance = 4096;
    if (passes == 1) return {right + kStreamDistance, bytes};
    return {upcoming, std::min(kLineBytes, ceil_div(bytes, passes))};
  }

  // Calls body(rows, tile, first vector) for each pass of a register tile over the weights.
  template <int kMostRows, class Body>
  INLINE void for_each_pass(const Body& body) const {
    for (int tile = first_tile; tile < end_tile; ++tile) {
      with_rows<kMostRows>(tiles.size(tile), [&](auto rows) {
        for (int v = 0; v < kUnit / kWidth; v += tile_vectors(rows)) body(rows, tile, v);
      });
    }
  }
  INLINE int passes() const {
    return (end_tile - first_tile) * kUnit / kWidth / tile_vectors(tiles.height);
  }
};

inline void finish_unit(const float* sums, int unit, int first_row, int end_row,
                        const Matrix& matrix, const LinearOptions& options, Rows residual,
                        Rows out) {
  const float* bias = matrix.bias.empty() ? nullptr : matrix.bias.data() + unit * kUnit;
  const float* scales = matrix.scales.empty() ? nullptr : matrix.scales.data() + unit * kUnit;
  const int outputs = matrix.gated ? kUnit / 2 : kUnit;
  const Activation activation = options.activation;
  const float cap = options.soft_cap;
  const auto product = [&](int column) {
    const Vec x = scales ? load(sums + column) * load(scales + column) : load(sums + column);
    return bias ? x + load(bias + column) : x;
  };
  for (int row = first_row; row < end_row; ++row, sums += kUnit) {
    float* to = out[row] + unit * outputs;
    const float* added = residual.data ? residual[row] + unit * outputs : nullptr;
    for (int at = 0; at < outputs; at += kWidth) {
      const int column = outputs == kUnit ? at : at + at / kLanes * kLanes;
      Vec x = activate(product(column), activation);
      if (outputs != kUnit) x *= product(column + kLanes);
      if (cap != 0) x = soft_cap(x, cap);
      store(to + at, added ? x + load(added + at) : x);
    }
  }
}

template <class Scheme>
void linear(Workspace& work, Rows in, const Matrix& matrix, const LinearOptions& options,
            Rows residual, Rows out) {
  const RowTiles tiles(in.count, Scheme::kRows);
  const int inputs = matrix.padded_inputs;
  const size_t tile_bytes = size_t(tiles.height) * inputs / kUnit * Scheme::kLeftGroupBytes;
  char* left = work.shared.reserve<char>(tile_bytes * tiles.count);
  work.pool.run(tiles.count, [&](int tile, int) {
    for (int row = 0; row < tiles.size(tile); ++row) {
      const NormedRow x(in[tiles.first(tile) + row], in.width, options.norm);
      Scheme::prepare(x, inputs, row, tiles.size(tile), left + tile * tile_bytes);
    }
  });

  // A band of rows, over one stretch of the inputs, stays in L2 while the weights pass by.
  const int stretches = ceil_div(inputs, Scheme::kStretch);
  const int stretch = round_up(ceil_div(inputs, stretches), kUnit);
  const RowTiles bands(tiles.count, ceil_div(Scheme::kBandRows, tiles.height));
  const int most_units = bands.count * matrix.units / (4 * work.pool.size());
  const RowTiles groups(matrix.units,
                        stretches == 1 || tiles.count < 4 ? 1 : std::clamp(most_units, 1, 4));
  const size_t unit_sums = size_t(bands.height) * tiles.height * kUnit;
  const int input_bytes = group_bytes(matrix.format);  // Of a whole unit.

  const size_t floats = unit_sums * groups.height + Scheme::kSpareFloats;
  work.run(bands.count * groups.count, floats, [&](int task, float* memory) {
    const int band = task / groups.count, group = task % groups.count;
    const int first_tile = bands.first(band), end_tile = first_tile + bands.size(band);
    const int first_unit = groups.first(group), end_unit = first_unit + groups.size(group);
    for (int input = 0; input < inputs; input += stretch) {
      const int end_input = std::min(inputs, input + stretch);
      for (int unit = first_unit; unit < end_unit; ++unit) {
        const char* right = matrix.unit(unit) + input * input_bytes;
        const char* upcoming = unit + 1 < end_unit ? right + matrix.unit_bytes
                               : end_input < inputs
                                   ? matrix.unit(first_unit) + end_input * input_bytes
                                   : matrix.unit(end_unit);
        float* sums = memory + Scheme::kSpareFloats + (unit - first_unit) * unit_sums;
        Scheme::multiply({left + first_tile * tile_bytes, tile_bytes, tiles, first_tile, end_tile,
                          right, input, end_input, sums, memory, upcoming});
        if (end_input < inputs) continue;
        finish_unit(sums, unit, tiles.first(first_tile), std::min(in.count, tiles.first(end_tile)),
                    matrix, options, residual, out);
      }
    }
  });
}
