// What a LoRA adapter adds to a linear layer. `shrink` runs before the product, and `expand` in its
// epilogue. Both work on one row in float32, so no row depends on its neighbours' adapters.

template <class Element>
constexpr int kVectorPairBytes = 2 * kLanes * Element::kBytes;

// LowRank::kRanks dot products for each row, as 16 sums that are added up at the end.
template <class Element, int kRows>
NOINLINE void shrink_tile(const float* normed, int inputs, const LowRank& change, int first_rank,
                          const AdaptedRow* const* rows) {
  constexpr int kRanks = LowRank::kRanks, kPair = kVectorPairBytes<Element>, kAhead = 2048;
  Vec lanes[kRows][kRanks][kParts];
  for (int part = 0; part < kParts; ++part) {
    const char* a = change.a + size_t(first_rank) * inputs * Element::kBytes + part * sizeof(Vec);
    Tile<kRows, kRanks> tile;
    tile.clear();
    for (int at = part * kWidth; at < inputs; at += 2 * kLanes, a += kRanks * kPair) {
      UNROLL for (int byte = 0; byte < kRanks * kPair; byte += 64) prefetch(a + kAhead + byte);
      UNROLL for (int which = 0; which < 2; ++which) {
        UNROLL for (int rank = 0; rank < kRanks; ++rank) {
          const Vec weights = Element::read(a + rank * kPair, kPair / 2, which);
          UNROLL for (int row = 0; row < kRows; ++row) tile.sums[row][rank] =
              fma(load(normed + row * inputs + at + which * kLanes), weights, tile.sums[row][rank]);
        }
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int rank = 0; rank < kRanks; ++rank) lanes[row][rank][part] =
          tile.sums[row][rank];
    }
  }
  for (int row = 0; row < kRows; ++row) {
    for (int rank = first_rank; rank < first_rank + kRanks; ++rank)
      rows[row]->shrunk[rank] = sum_lanes(lanes[row][rank - first_rank]) * change.scales[rank];
  }
}

inline void shrink(Workspace& work, Rows in, const Norm& norm, const std::vector<AdaptedRow>& all) {
  constexpr int kRows = kAccumulators >= 16 ? 4 : 2;
  std::vector<const AdaptedRow*> rows;
  for (const AdaptedRow& row : all) {
    if (row.change) rows.push_back(&row);
  }
  std::stable_sort(rows.begin(), rows.end(), [](auto a, auto b) { return a->change < b->change; });
  std::vector<int> starts;
  for (int row = 0; row < int(rows.size()); ++row) {
    if (row == 0 || row - starts.back() == kRows || rows[row]->change != rows[row - 1]->change)
      starts.push_back(row);
  }
  const int tiles = starts.size(), inputs = in.stride();
  const int shares = std::min(4, ceil_div(work.pool.size(), tiles));
  starts.push_back(rows.size());
  work.run(tiles * shares, kRows * size_t(inputs), [&](int task, float* normed) {
    const AdaptedRow* const* own = &rows[starts[task / shares]];
    const int count = starts[task / shares + 1] - starts[task / shares], share = task % shares;
    for (int row = 0; row < count; ++row) {
      const NormedRow x(in[own[row] - all.data()], in.width, norm);
      for (int at = 0; at < inputs; at += kWidth) store(normed + row * inputs + at, x[at]);
    }
    const LowRank& change = *own[0]->change;
    const int blocks = change.rank / LowRank::kRanks;
    for (int block = blocks * share / shares; block < blocks * (share + 1) / shares; ++block) {
      with_rows<kRows>(count, [&](auto height) {
        (change.format == Format::kF32
             ? shrink_tile<F32, height>
             : shrink_tile<BF16, height>)(normed, inputs, change, block * LowRank::kRanks, own);
      });
    }
  });
}

// What the row adds to each column of a unit.
template <class Element>
NOINLINE void expand_unit(const AdaptedRow& row, int unit, float* to) {
  constexpr int kPair = kVectorPairBytes<Element>;
  const LowRank::Panel* panel = &row.change->panels[unit * kUnit / kLanes];
  // The next unit's follow, and can come from memory while its product is computed.
  const size_t ahead = size_t(panel->end - panel->first) * kUnit * Element::kBytes;
  prefetch(panel + 2 * kUnit / kLanes);
  for (int column = 0; column < kUnit; column += kLanes, ++panel) {
    Vec sums[2][kParts] = {};
    const char* b = panel->b;
    for (int rank = panel->first; rank < panel->end; rank += 2, b += kPair) {
      UNROLL for (int byte = 0; byte < kPair; byte += 64) prefetch(b + ahead + byte);
      UNROLL for (int which = 0; which < 2; ++which) {
        UNROLL for (int part = 0; part < kParts; ++part) sums[which][part] =
            fma(splat(row.shrunk[rank + which]),
                Element::read(b + part * sizeof(Vec), kPair / 2, which), sums[which][part]);
      }
    }
    UNROLL for (int part = 0; part < kParts; ++part)
        store(to + column + part * kWidth, sums[0][part] + sums[1][part]);
  }
}

INLINE void expand(const AdaptedRow& row, int unit, float* to) {
  (row.change->format == Format::kF32 ? expand_unit<F32> : expand_unit<BF16>)(row, unit, to);
}
