// Layers with a state. Prompts and decoding run the same loop over rows, on a copy of a part of the
// state that fits in the first cache.

// Calls run(first row, end row) over a span, and save(pages, end row) wherever the batch asks.
template <class Run, class Save>
INLINE void between_saves(const Span& span, const StateTable& table, const Run& run,
                          const Save& save) {
  int done = 0;
  for (const auto& [rows, pages] : table.saves) {
    if (rows > done) run(span.first_row + done, span.first_row + rows);
    save(pages, span.first_row + (done = rows));
  }
  if (span.rows > done) run(span.first_row + done, span.first_row + span.rows);
}

inline void convolve(Workspace& work, Rows in, const ConvolutionOptions& options,
                     const Batch& batch, const Pages& pool, Rows out) {
  constexpr int kStrip = 512;
  const int kept = options.taps - 1, stride = in.stride(), strips = ceil_div(stride, kStrip);
  work.run(batch.spans.size() * strips, kept * kStrip, [&](int task, float* history) {
    const Span& span = batch.spans[task / strips];
    const StateTable& table = batch.states[task / strips];
    const int first = task % strips * kStrip, width = std::min(kStrip, in.width - first);
    const auto place = [&](int tap) { return options.offset + size_t(tap) * stride + first; };
    std::fill_n(history, kept * kStrip, 0.f);
    for (int tap = 0; tap < kept && span.first_slot > 0; ++tap)
      read_state(pool, table.pages, place(tap), history + tap * kStrip, width);
    const auto input = [&](int row, int tap) -> const float* {
      const int own = row - span.first_row + tap;
      return own < kept ? history + own * kStrip : in[row + tap - kept] + first;
    };
    const auto run = [&](int first_row, int end_row) {
      for (int row = first_row; row < end_row; ++row) {
        const float* inputs[kMaxTaps];
        for (int tap = 0; tap <= kept; ++tap) inputs[tap] = input(row, tap);
        for (int at = 0; at < width; at += kWidth) {
          Vec sum[] = {load(&options.bias[first + at])};
          for (int tap = 0; tap <= kept; ++tap)
            *sum = fma(load(inputs[tap] + at), load(&options.weights[tap * stride + first + at]),
                       *sum);
          activate(sum, options.activation);
          store(out[row] + first + at, *sum);
        }
      }
    };
    between_saves(span, table, run, [&](const std::vector<int>& pages, int row) {
      for (int tap = 0; tap < kept; ++tap)
        write_state(pool, pages, place(tap), input(row, tap), width);
    });
  });
}

// Where the parts of a prepared row are. Each head has a decay, and a strength for its update.
struct Prepared {
  int keys, decays, strengths, width;
  explicit Prepared(const RecurrenceOptions& options)
      : keys(options.groups * options.key_size),
        decays(2 * keys),
        strengths(decays + options.heads),
        width(strengths + options.heads) {}
};

inline void prepare_recurrence(const float* x, const float* gates, const RecurrenceOptions& options,
                               float* to) {
  const Prepared at(options);
  const int size = options.key_size, values = options.heads * options.value_size;
  if (!options.delta) {
    std::copy_n(x + values + at.keys, at.keys, to);
    std::copy_n(x + values, at.keys, to + at.keys);
  }
  for (int first = 0; first < 2 * at.keys && options.delta; first += size) {
    const float mean = mean_over(size, [&](int index, Vec sum) {
      const Vec part = load_within(x + first, index, size);
      return fma(part, part, sum);
    });
    const float scale = 1 / __builtin_sqrtf((mean * size + 1e-6f) * (first < at.keys ? size : 1));
    for (int index = 0; index < size; index += kWidth)
      store_within(to + first, index, size, load_within(x + first, index, size) * scale);
  }
  for (int head = 0; head < options.heads; ++head) {
    const float logit = gates[options.delta * options.heads + head] + options.step_bias[head];
    const float step = logit <= 20 ? exact_log(1.0 + exp(logit)) : logit;  // Softplus.
    to[at.decays + head] = exp(options.rates[head] * step);
    to[at.strengths + head] = options.delta ? 1 / (1 + exp(-gates[head])) : step;
  }
}

// Some columns of one head. Its state is [key element][kStateColumns].
struct StateTile {
  Rows prepared, in, out;
  int head, group, first_value, first_output, columns;
};

// Lanes run across columns, and each sum over the keys' elements in order. The delta rule needs
// what the state recalls for a row's key, so the pass for the row before adds that up as well.
template <bool kDelta>
NOINLINE void advance_state(float* state, const StateTile& tile, const RecurrenceOptions& options,
                            int first_row, int end_row) {
  constexpr int kVectors = kWidth == 4 ? 4 : 2;
  const Prepared at(options);
  const int size = options.key_size;
  const float skip = options.skip.empty() ? 0 : options.skip[tile.head];
  const auto key_of = [&](int row) { return tile.prepared[row] + at.keys + tile.group * size; };
  for (int column = 0; column < tile.columns; column += kVectors * kWidth) {
    Vec recalled[kVectors] = {};
    for (int index = 0; index < size && kDelta; ++index) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        recalled[v] = fma(load(state + index * kStateColumns + column + v * kWidth),
                          splat(key_of(first_row)[index]), recalled[v]);
      }
    }
    for (int row = first_row; row < end_row; ++row) {
      const float *key = key_of(row), *query = key - at.keys;
      const float* next = key_of(std::min(row + 1, end_row - 1));
      const float decay = tile.prepared[row][at.decays + tile.head];
      const float strength = tile.prepared[row][at.strengths + tile.head];
      prefetch_floats(key_of(row + 2), size), prefetch_floats(key_of(row + 2) - at.keys, size);
      prefetch_floats(tile.in[row + 2] + tile.first_value, kStateColumns);
      prefetch(tile.prepared[row + 2] + at.decays + tile.head);
      Vec updates[kVectors], sums[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec value =
            load_within(tile.in[row] + tile.first_value, column + v * kWidth, tile.columns);
        updates[v] = (kDelta ? value - decay * recalled[v] : value) * strength;
        sums[v] = value * skip, recalled[v] = Vec{};
      }
      float* line = state + column;
      for (int index = 0; index < size; ++index, line += kStateColumns) {
        const Vec k = splat(key[index]), q = splat(query[index]), k_next = splat(next[index]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec updated = fma(updates[v], k, load(line + v * kWidth) * decay);
          store(line + v * kWidth, updated);
          sums[v] = fma(updated, q, sums[v]);
          if (kDelta) recalled[v] = fma(updated, k_next, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store_within(
          tile.out[row] + tile.first_output, column + v * kWidth, tile.columns, sums[v]);
    }
  }
}

inline void recur(Workspace& work, Rows in, Rows gates, const RecurrenceOptions& options,
                  const Batch& batch, const Pages& pool, Rows out) {
  const Prepared at(options);
  Rows prepared{nullptr, in.count, at.width};
  prepared.data = work.shared.reserve<float>(in.count * prepared.stride());
  for_each_row(work, in.count,
               [&](int row) { prepare_recurrence(in[row], gates[row], options, prepared[row]); });

  const int per_head = ceil_div(options.value_size, kStateColumns),
            tiles = options.heads * per_head;
  const size_t floats = options.key_size * kStateColumns;
  work.run(batch.spans.size() * tiles, floats, [&](int task, float* state) {
    const Span& span = batch.spans[task / tiles];
    const StateTable& table = batch.states[task / tiles];
    const int head = task % tiles / per_head, column = task % per_head * kStateColumns;
    const int group =
        options.tiled ? head % options.groups : head / (options.heads / options.groups);
    const int output = head * options.value_size + column;
    const StateTile tile{prepared, in,
                         out,      head,
                         group,    options.delta * 2 * at.keys + output,
                         output,   std::min(kStateColumns, options.value_size - column)};
    const size_t place = options.offset + task % tiles * floats;
    span.first_slot ? read_state(pool, table.pages, place, state, floats)
                    : void(std::fill_n(state, floats, 0.f));
    const auto advance = options.delta ? advance_state<true> : advance_state<false>;
    between_saves(
        span, table, [&](int first, int end) { advance(state, tile, options, first, end); },
        [&](const std::vector<int>& pages, int) {
          write_state(pool, pages, place, state, floats);
        });
  });
}
