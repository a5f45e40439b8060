// A mixture of experts. Each expert multiplies only the rows that were routed to it, and a row's
// experts are added in their own order, so no row depends on its neighbours.

struct Route {
  int expert, row;
  float weight;
};

// Fills in a row's routes, with their scores as weights. Ties go to the lowest expert.
template <class Score>
INLINE void choose(int count, int chosen, int row, const Score& score_of, Route* routes) {
  for (int expert = 0, found = 0; expert < count; ++expert) {
    const float score = score_of(expert);
    if (found == chosen && !(score > routes[found - 1].weight)) continue;
    int place = found < chosen ? found++ : found - 1;
    for (; place > 0 && routes[place - 1].weight < score; --place)
      routes[place] = routes[place - 1];
    routes[place] = {expert, row, score};
  }
}

inline void keep_best_groups(std::vector<float>& scores, const ExpertOptions& options) {
  const int size = scores.size() / options.groups;
  const auto worth = [&](int group) {
    Route best[2] = {};
    choose(size, 2, 0, [&](int n) { return scores[group * size + n]; }, best);
    return best[0].weight + best[1].weight;
  };
  std::vector<Route> groups(options.groups);
  choose(options.groups, options.groups, 0, worth, groups.data());
  for (int rank = options.chosen_groups; rank < options.groups; ++rank)
    std::fill_n(&scores[groups[rank].expert * size], size, -kInfinity);
}

inline void route_by_sigmoids(const float* logits, int count, int row, const ExpertOptions& options,
                              Route* routes) {
  const auto share = [&](int expert) { return 1 / (1 + exp(-logits[expert])); };
  const auto& bias = options.choice_bias;
  std::vector<float> scores(count);
  for (int n = 0; n < count; ++n) scores[n] = share(n) + (bias.empty() ? 0 : bias[n]);
  if (options.chosen_groups < options.groups) keep_best_groups(scores, options);
  choose(count, options.chosen, row, [&](int n) { return scores[n]; }, routes);
  float total = 0;
  for (int n = 0; n < options.chosen; ++n) total += routes[n].weight = share(routes[n].expert);
  for (int n = 0; n < options.chosen && options.routing == Routing::kSigmoidOfChosen; ++n)
    routes[n].weight /= total + options.epsilon;
}

inline void route_row(const float* logits, int count, int row, const ExpertOptions& options,
                      Route* routes) {
  if (options.routing >= Routing::kSigmoid)
    return route_by_sigmoids(logits, count, row, options, routes);
  const int found = options.chosen;
  choose(count, found, row, [&](int expert) { return logits[expert]; }, routes);
  const float peak = logits[routes[0].expert];
  float total = 0;
  for (Route* route = routes; route < routes + found; ++route) {
    const float logit = logits[route->expert];
    route->weight =
        options.routing == Routing::kSigmoidInput ? 1 / (1 + exp(-logit)) : exp(logit - peak);
    total += route->weight;
  }
  if (options.routing == Routing::kSigmoidInput) return;
  if (options.routing == Routing::kSoftmax) {
    total = sum_over(
        0, count, [&](int at) { return exp(load_within(logits, at, count, -kInfinity) - peak); });
  }
  for (Route* route = routes; route < routes + found; ++route) route->weight /= total;
}

// Runs of matrices that have one format go to its kernel together.
inline void multiply_all(const KernelSet& set, Workspace& work, const std::vector<LinearJob>& jobs,
                         const LinearOptions& options) {
  for (size_t first = 0, end = 0; first < jobs.size(); first = end) {
    const Format format = jobs[first].matrix->format;
    while (end < jobs.size() && jobs[end].matrix->format == format) ++end;
    set.matrix[format].linear(work, &jobs[first], end - first, options);
  }
}

// Some experts' routes, in their order. Each of the two products is one list of tasks.
inline void run_experts(const KernelSet& set, Workspace& work, Rows in,
                        const ExpertOptions& options, const Route* routes, int count, Rows out) {
  const bool scales_input = options.routing == Routing::kSigmoidInput;
  size_t inner_floats = 0;
  for (int n = 0; n < count; ++n) inner_floats += options.down[routes[n].expert]->padded_inputs;
  const Rows rows{work.routed.reserve<float>(count * in.stride() + inner_floats), count, in.width};
  std::vector<LinearJob> firsts, seconds;
  float* next = rows[count];
  for (int first = 0, end = 0; first < count; first = end) {
    const int expert = routes[first].expert;
    while (end < count && routes[end].expert == expert) ++end;
    const Rows own{rows[first], end - first, in.width};
    const Rows inner{next, own.count, options.down[expert]->inputs};
    firsts.push_back({own, options.gate_and_up[expert].get(), {}, inner});
    seconds.push_back({inner, options.down[expert].get(), {}, own});
    next = inner[inner.count];
  }
  for_each_row(work, count, [&](int row) {
    const float* from = in[routes[row].row];
    const float scale = scales_input ? routes[row].weight : 1;
    for (int at = 0; at < in.width; at += kWidth) store(rows[row] + at, load(from + at) * scale);
  });
  multiply_all(set, work, firsts, {{}, options.activation});
  multiply_all(set, work, seconds, {});
  // A task has some rows of the output, and adds each one's experts in order.
  const int tasks = std::min({out.count, ceil_div(count, 8), 2 * work.pool.size()});
  work.pool.run(tasks, [&](int task, int) {
    for (int row = 0; row < count; ++row) {
      const Route& route = routes[row];
      if (int64_t{route.row} * tasks / out.count != task) continue;
      const auto& scales = options.expert_scales;
      const float factor = options.scale * (scales.empty() ? 1 : scales[route.expert]);
      const float scale = (scales_input ? 1 : route.weight) * factor;
      float* to = out[route.row];
      for (int at = 0; at < in.width; at += kWidth)
        store(to + at, load(to + at) + load(rows[row] + at) * scale);
    }
  });
}

inline void experts(const KernelSet& set, Workspace& work, Rows in, Rows router,
                    const ExpertOptions& options, Rows residual, Rows out) {
  std::vector<Route> routes(size_t(in.count) * options.chosen);
  for_each_row(work, in.count, [&](int row) {
    route_row(router[row], router.width, row, options, &routes[size_t(row) * options.chosen]);
    std::copy_n(residual[row], out.width, out[row]);
  });
  std::stable_sort(routes.begin(), routes.end(),
                   [](const Route& a, const Route& b) { return a.expert < b.expert; });
  // So many rows at once stay in the threads' caches.
  const size_t most = 32 * work.pool.size();
  for (size_t first = 0, end = 0; first < routes.size(); first = end) {
    end = std::min(routes.size(), first + most);
    while (end < routes.size() && routes[end].expert == routes[end - 1].expert) ++end;
    run_experts(set, work, in, options, &routes[first], end - first, out);
  }
}
