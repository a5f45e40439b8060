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

// Takes the finished sums of one unit to the output.
struct Epilogue {
  const Matrix& matrix;
  const LinearOptions& options;
  Rows residual, out;
  int unit;

  INLINE int outputs() const { return matrix.gated ? kUnit / 2 : kUnit; }

  // These lines are in memory or in another core's cache, and would stall `finish`.
  INLINE void ask_for(int first_row, int rows) const {
    for (int at = unit * outputs(); at < (unit + 1) * outputs(); at += kLanes) {
      for (int row = first_row; row < first_row + rows; ++row) {
        prefetch_to_write(out[row] + at);
        if (residual.data) prefetch(residual[row] + at);
      }
    }
    for (int at = unit * kUnit; at < (unit + 1) * kUnit; at += kLanes) {
      if (!matrix.scales.empty()) prefetch(matrix.scales.data() + at);
      if (!matrix.bias.empty()) prefetch(matrix.bias.data() + at);
    }
  }

  INLINE void finish(const float* sums, int first_row, int rows) const {
    if (options.adapted) return finish_adapted(sums, first_row, rows);
    const bool plain = options.activation == Activation::kNone && options.soft_cap == 0;
    matrix.gated ? finish_rows<true, false>(sums, first_row, rows)
    : plain      ? finish_rows<false, true>(sums, first_row, rows)
                 : finish_rows<false, false>(sums, first_row, rows);
  }

  NOINLINE void finish_adapted(const float* sums, int first_row, int rows) const {
    for (int row = first_row; row < first_row + rows; ++row, sums += kUnit) {
      float change[kUnit];
      const AdaptedRow& own = options.adapted[row];
      if (own.change) expand(own, unit, change);
      if (!own.change) std::fill_n(change, kUnit, -0.f);  // Adding that changes no bit.
      matrix.gated ? finish_rows<true, false, true>(sums, row, 1, change)
                   : finish_rows<false, false, true>(sums, row, 1, change);
    }
  }

  template <bool kGated, bool kPlain, bool kAdapted = false>
  NOINLINE void finish_rows(const float* sums, int first_row, int rows,
                            const float* change = nullptr) const {
    constexpr int kVectors = kUnit / kWidth, kOutputs = kGated ? kVectors / 2 : kVectors;
    Vec scales[kVectors], bias[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int column = unit * kUnit + v * kWidth;
      scales[v] = matrix.scales.empty() ? splat(1) : load(matrix.scales.data() + column);
      bias[v] = matrix.bias.empty() ? Vec{} : load(matrix.bias.data() + column);
    }
    const Activation activation = options.activation;
    const float cap = options.soft_cap;
    const size_t stride = out.stride();
    float* to = out[first_row] + unit * outputs();
    const float* added = residual.data ? residual[first_row] + unit * outputs() : nullptr;
    const auto product = [&](int v) {
      const Vec base = load(sums + v * kWidth) * scales[v] + bias[v];
      return kAdapted ? base + load(change + v * kWidth) : base;
    };
    for (size_t row = 0; row < rows * stride; row += stride, sums += kUnit) {
      Vec x[kOutputs];
      UNROLL for (int v = 0; v < kOutputs; ++v) x[v] =
          product(kGated ? v + v / kParts * kParts : v);
      if (!kPlain) activate(x, activation);
      UNROLL for (int v = 0; v < kOutputs; ++v) {
        if (kGated) {
          const Vec up = product(v + v / kParts * kParts + kParts);
          x[v] *= activation != Activation::kClampedGate
                      ? up
                      : min(splat(kGateLimit), max(splat(-kGateLimit), up)) + 1;
        }
        if (!kPlain && cap != 0) x[v] = soft_cap(x[v], cap);
        store(to + row + v * kWidth, added ? x[v] + load(added + row + v * kWidth) : x[v]);
      }
    }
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
  const char* upcoming;      // The weights of the next product.
  const Epilogue* epilogue;  // For the last stretch.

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

  // Tile by tile, so that the output's lines come and go while the next tile is multiplied.
  INLINE void begin(int tile) const {
    if (epilogue) epilogue->ask_for(tiles.first(tile), tiles.size(tile));
  }
  INLINE void end(int tile) const {
    if (epilogue) epilogue->finish(sums_of(tile), tiles.first(tile), tiles.size(tile));
  }

  // Calls body(rows, tile, first vector) for each pass of a register tile over the weights.
  template <int kMostRows, class Body>
  INLINE void for_each_pass(const Body& body) const {
    for (int tile = first_tile; tile < end_tile; ++tile) {
      begin(tile);
      with_rows<kMostRows>(tiles.size(tile), [&](auto rows) {
        for (int v = 0; v < kUnit / kWidth; v += tile_vectors(rows)) body(rows, tile, v);
      });
      end(tile);
    }
  }
  INLINE int passes() const {
    return (end_tile - first_tile) * kUnit / kWidth / tile_vectors(tiles.height);
  }
};

// `spare` has room for two padded rows.
inline NormedRow reordered(const NormedRow& x, const Matrix& matrix, float* spare) {
  float* normed = spare + matrix.padded_inputs;
  for (int at = 0; at < matrix.inputs; at += kWidth) store(normed + at, x[at]);
  for (int at = 0; at < matrix.inputs; ++at) spare[at] = normed[matrix.order[at]];
  return {spare, matrix.inputs, {}};
}

template <class Scheme>
void linear(Workspace& work, Rows in, const Matrix& matrix, const LinearOptions& options,
            Rows residual, Rows out) {
  const RowTiles tiles(in.count, Scheme::kRows);
  const int inputs = matrix.padded_inputs;
  const size_t tile_bytes = size_t(tiles.height) * inputs / kUnit * Scheme::kLeftGroupBytes;
  char* left = work.shared.reserve<char>(tile_bytes * tiles.count);
  work.run(tiles.count, matrix.order.empty() ? 0 : 2 * inputs, [&](int tile, float* spare) {
    for (int row = 0; row < tiles.size(tile); ++row) {
      NormedRow x(in[tiles.first(tile) + row], in.width, options.norm);
      if (!matrix.order.empty()) x = reordered(x, matrix, spare);
      Scheme::prepare(x, inputs, row, tiles.size(tile), left + tile * tile_bytes);
    }
  });

  // A band of rows, over one stretch of the inputs, stays in L2 while the weights pass by.
  const int stretches = ceil_div(inputs, Scheme::kStretch);
  const int stretch = round_up(ceil_div(inputs, stretches), Scheme::kStretchUnit);
  int band_count = ceil_div(in.count, Scheme::kBandRows);
  // Threads that get whole bands keep their rows from one op to the next.
  if (band_count >= work.pool.size()) band_count = round_up(band_count, work.pool.size());
  const RowTiles bands(tiles.count, ceil_div(tiles.count, band_count));
  const int most_units = bands.count * matrix.units / (4 * work.pool.size());
  const RowTiles groups(matrix.units,
                        stretches == 1 || tiles.count < 4 ? 1 : std::clamp(most_units, 1, 4));
  const size_t unit_sums = size_t(bands.height) * tiles.height * kUnit;
  const size_t stretch_bytes = column_bytes(matrix.format, stretch) * kUnit;

  const size_t floats = unit_sums * groups.height + Scheme::kSpareFloats;
  work.run(bands.count * groups.count, floats, [&](int task, float* memory) {
    const int band = task / groups.count, group = task % groups.count;
    const int first_tile = bands.first(band), end_tile = first_tile + bands.size(band);
    const int first_unit = groups.first(group), end_unit = first_unit + groups.size(group);
    for (int input = 0; input < inputs; input += stretch) {
      const int end_input = std::min(inputs, input + stretch);
      const size_t start = input / stretch * stretch_bytes;
      for (int unit = first_unit; unit < end_unit; ++unit) {
        const char* right = matrix.unit(unit) + start;
        const char* upcoming = unit + 1 < end_unit ? right + matrix.unit_bytes
                               : end_input < inputs
                                   ? matrix.unit(first_unit) + start + stretch_bytes
                                   : matrix.unit(end_unit);
        float* sums = memory + Scheme::kSpareFloats + (unit - first_unit) * unit_sums;
        const Epilogue epilogue{matrix, options, residual, out, unit};
        Scheme::multiply({left + first_tile * tile_bytes, tile_bytes, tiles, first_tile, end_tile,
                          right, input, end_input, sums, memory, upcoming,
                          end_input == inputs ? &epilogue : nullptr});
      }
    }
  });
}
