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

// How a scheme wants its work cut.
struct Blocking {
  int rows, left_group_bytes, stretch, stretch_unit, band_rows;
};

// One job's tasks. A band of rows, over one stretch of the inputs, stays in L2 while the weights
// pass by.
struct JobPlan {
  NOINLINE JobPlan(const LinearJob& job, const Blocking& blocking, int threads)
      : job(job), tiles(job.in.count, blocking.rows), bands(1, 1), groups(1, 1) {
    const int inputs = job.matrix->padded_inputs, units = job.matrix->units;
    tile_bytes = size_t(tiles.height) * inputs / kUnit * blocking.left_group_bytes;
    const int stretches = ceil_div(inputs, blocking.stretch);
    stretch = round_up(ceil_div(inputs, stretches), blocking.stretch_unit);
    int band_count = ceil_div(job.in.count, blocking.band_rows);
    // Threads that get whole bands keep their rows from one op to the next.
    if (band_count >= threads && band_count > 1) band_count = round_up(band_count, threads);
    bands = RowTiles(tiles.count, ceil_div(tiles.count, band_count));
    const int most_units = std::clamp(bands.count * units / (4 * threads), 1, 4);
    groups = RowTiles(units, stretches == 1 || tiles.count < 4 ? 1 : most_units);
    unit_sums = size_t(bands.height) * tiles.height * kUnit;
  }

  LinearJob job;
  RowTiles tiles, bands, groups;
  int stretch;
  size_t tile_bytes, unit_sums;
  size_t left_start = 0;
  int first_tile = 0, first_task = 0;  // Among those of all jobs.
};

template <int JobPlan::* kFirst>
INLINE const JobPlan& plan_of(const std::vector<JobPlan>& plans, int index) {
  const JobPlan* plan = plans.data();
  while (plan < &plans.back() && plan[1].*kFirst <= index) ++plan;
  return *plan;
}

using PrepareRow = void (*)(const NormedRow&, int inputs, int row, int rows, char* tile);

// `following` is the memory that the thread is likely to read after this job's.
inline void run_task(const JobPlan& plan, int task, const char* left, const char* following,
                     const LinearOptions& options, void (*multiply)(const Product&), float* spare,
                     float* all_sums) {
  const Matrix& matrix = *plan.job.matrix;
  const int band = task / plan.groups.count, group = task % plan.groups.count;
  const int first_tile = plan.bands.first(band), end_tile = first_tile + plan.bands.size(band);
  const int first_unit = plan.groups.first(group), end_unit = first_unit + plan.groups.size(group);
  const size_t stretch_bytes = column_bytes(matrix.format, plan.stretch) * kUnit;
  if (end_unit < matrix.units || !following) following = matrix.unit(end_unit);
  size_t start = 0;
  for (int input = 0; input < matrix.padded_inputs; input += plan.stretch, start += stretch_bytes) {
    const int end_input = std::min(matrix.padded_inputs, input + plan.stretch);
    const bool is_last = end_input == matrix.padded_inputs;
    for (int unit = first_unit; unit < end_unit; ++unit) {
      const char* right = matrix.unit(unit) + start;
      const char* upcoming = unit + 1 < end_unit ? right + matrix.unit_bytes
                             : is_last           ? following
                                                 : matrix.unit(first_unit) + start + stretch_bytes;
      const Epilogue epilogue{matrix, options, plan.job.residual, plan.job.out, unit};
      multiply({left + first_tile * plan.tile_bytes, plan.tile_bytes, plan.tiles, first_tile,
                end_tile, right, input, end_input, all_sums + (unit - first_unit) * plan.unit_sums,
                spare, upcoming, is_last ? &epilogue : nullptr});
    }
  }
}

inline void run_jobs(Workspace& work, const LinearJob* jobs, int count,
                     const LinearOptions& options, const Blocking& blocking, size_t spare_floats,
                     PrepareRow prepare, void (*multiply)(const Product&)) {
  std::vector<JobPlan> plans;
  plans.reserve(count);
  size_t left_bytes = 0, sums = 0, reordering = 0, weight_bytes = 0;
  int tiles = 0, tasks = 0;
  for (const LinearJob* job = jobs; job < jobs + count; ++job) {
    JobPlan& plan = plans.emplace_back(*job, blocking, work.pool.size());
    plan.left_start = left_bytes, plan.first_tile = tiles, plan.first_task = tasks;
    left_bytes += round_up<size_t>(plan.tile_bytes * plan.tiles.count, 128);
    tiles += plan.tiles.count, tasks += plan.bands.count * plan.groups.count;
    sums = std::max(sums, plan.unit_sums * plan.groups.height);
    if (!job->matrix->order.empty())
      reordering = std::max<size_t>(reordering, 2 * job->matrix->padded_inputs);
    weight_bytes += job->matrix->units * job->matrix->unit_bytes;
  }
  char* left = work.shared.reserve<char>(left_bytes);
  work.run(tiles, reordering, [&](int index, float* spare) {
    const JobPlan& plan = plan_of<&JobPlan::first_tile>(plans, index);
    const Matrix& matrix = *plan.job.matrix;
    const int tile = index - plan.first_tile, rows = plan.tiles.size(tile);
    for (int row = 0; row < rows; ++row) {
      NormedRow x(plan.job.in[plan.tiles.first(tile) + row], matrix.inputs, options.norm);
      if (!matrix.order.empty()) x = reordered(x, matrix, spare);
      prepare(x, matrix.padded_inputs, row, rows, left + plan.left_start + tile * plan.tile_bytes);
    }
  });
  work.note(tasks, weight_bytes);
  work.run(tasks, sums + spare_floats, [&](int task, float* memory) {
    const JobPlan& plan = plan_of<&JobPlan::first_task>(plans, task);
    const char* following = &plan < &plans.back() ? (&plan)[1].job.matrix->data : nullptr;
    run_task(plan, task - plan.first_task, left + plan.left_start, following, options, multiply,
             memory, memory + spare_floats);
  });
}

template <class Scheme>
NOINLINE void prepare_row(const NormedRow& x, int inputs, int row, int rows, char* tile) {
  const NormedRow own = x;  // A copy stays in registers, whatever is stored meanwhile.
  Scheme::prepare(own, inputs, row, rows, tile);
}

template <class Scheme>
void linear(Workspace& work, const LinearJob* jobs, int count, const LinearOptions& options) {
  constexpr Blocking kBlocking{Scheme::kRows, Scheme::kLeftGroupBytes, Scheme::kStretch,
                               Scheme::kStretchUnit, Scheme::kBandRows};
  run_jobs(work, jobs, count, options, kBlocking, Scheme::kSpareFloats, prepare_row<Scheme>,
           Scheme::multiply);
}
