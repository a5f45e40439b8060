// Linear layers: cutting the work into tasks, and the fused epilogue. A scheme (FloatScheme, ...)
// says how a row becomes a left operand and how tiles are multiplied.

// Where one task's products go, and what it will read next.
struct Product {
  const char* left;  // The first tile's operand.
  size_t left_tile_bytes;
  RowTiles tiles;
  int first_tile, end_tile;
  const char* right;  // Four panels.
  size_t panel_bytes;
  int first_input, end_input;
  float* sums;  // [row][kUnit]; continued if first_input > 0.
  float* spare;
  const char* upcoming;  // The four panels' part that follows this one.
};

inline void finish_unit(const float* sums, int unit, int first_row, int end_row,
                        const Matrix& matrix, const LinearOptions& options, Rows residual,
                        Rows out) {
  const float* bias = matrix.bias.empty() ? nullptr : matrix.bias.data() + unit * kUnit;
  const int outputs = matrix.gated ? kUnit / 2 : kUnit;
  const Activation activation = options.activation;
  const float cap = options.soft_cap;
  for (int row = first_row; row < end_row; ++row, sums += kUnit) {
    float* to = out[row] + unit * outputs;
    const float* added = residual.data ? residual[row] + unit * outputs : nullptr;
    for (int at = 0; at < outputs; at += kWidth) {
      const int column = outputs == kUnit ? at : at + at / kLanes * kLanes;
      Vec x = load(sums + column);
      if (bias) x += load(bias + column);
      x = activate(x, activation);
      if (outputs != kUnit) {
        const Vec up = load(sums + column + kLanes);
        x *= bias ? up + load(bias + column + kLanes) : up;
      }
      if (cap != 0) x = soft_cap(x, cap);
      store(to + at, added ? x + load(added + at) : x);
    }
  }
}

template <class Scheme>
void linear_with(Workspace& work, Rows in, const Matrix& matrix, const LinearOptions& options,
                 Rows residual, Rows out) {
  const RowTiles tiles(in.count, Scheme::tile_rows(in.count));
  const size_t tile_bytes = Scheme::left_bytes(tiles.height, matrix.padded_inputs);
  char* left = work.shared.reserve<char>(tile_bytes * tiles.count);
  work.pool.run(tiles.count, [&](int tile, int) {
    for (int row = 0; row < tiles.size(tile); ++row) {
      const NormedRow x(in[tiles.first(tile) + row], in.width, options.norm);
      Scheme::prepare(x, matrix, row, tiles.size(tile), left + tile * tile_bytes);
    }
  });

  // A band of rows, over one stretch of the inputs, stays in L2 while the weights pass by.
  const int inputs = matrix.padded_inputs;
  const int stretches = tiles.count == 1 ? 1 : ceil_div(inputs, Scheme::kStretch);
  const int stretch = round_up(ceil_div(inputs, stretches), kUnit);
  const RowTiles bands(tiles.count, ceil_div(Scheme::kBandRows, tiles.height));
  const int band_rows = bands.height * tiles.height;
  const int units = matrix.panels / (kUnit / kLanes);
  const int most_units = bands.count * units / (4 * work.pool.size());
  const RowTiles groups(units, stretches == 1 ? 1 : std::clamp(most_units, 1, 4));
  const size_t unit_bytes = matrix.panel_bytes * (kUnit / kLanes);
  const size_t unit_sums = size_t(band_rows) * kUnit;

  const size_t floats = unit_sums * groups.height + Scheme::kSpareFloats;
  work.run(bands.count * groups.count, floats, [&](int task, float* memory) {
    const int band = task / groups.count, group = task % groups.count;
    const int first_tile = bands.first(band), end_tile = first_tile + bands.size(band);
    const char* weights = matrix.data + groups.first(group) * unit_bytes;
    for (int input = 0; input < inputs; input += stretch) {
      const int end_input = std::min(inputs, input + stretch);
      for (int unit = 0; unit < groups.size(group); ++unit) {
        const char* right = weights + unit * unit_bytes;
        const char* upcoming = right + unit_bytes;
        if (unit + 1 < groups.size(group)) {
          upcoming += Scheme::right_offset(input);
        } else if (end_input < inputs) {
          upcoming = weights + Scheme::right_offset(end_input);
        }
        float* sums = memory + Scheme::kSpareFloats + unit * unit_sums;
        Scheme::multiply({left + first_tile * tile_bytes, tile_bytes, tiles, first_tile, end_tile,
                          right, matrix.panel_bytes, input, end_input, sums, memory, upcoming});
        if (end_input < inputs) continue;
        finish_unit(sums, groups.first(group) + unit, tiles.first(first_tile),
                    std::min(in.count, tiles.first(end_tile)), matrix, options, residual, out);
      }
    }
  });
}
