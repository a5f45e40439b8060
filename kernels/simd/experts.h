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

inline void experts(const KernelSet& set, Workspace& work, Rows in, Rows router,
                    const ExpertOptions& options, Rows residual, Rows out) {
  std::vector<Route> routes(size_t(in.count) * options.chosen);
  for_each_row(work, in.count, [&](int row) {
    route_row(router[row], router.width, row, options, &routes[size_t(row) * options.chosen]);
    std::copy_n(residual[row], out.width, out[row]);
  });
  std::stable_sort(routes.begin(), routes.end(),
                   [](const Route& a, const Route& b) { return a.expert < b.expert; });

  const bool scales_input = options.routing == Routing::kSigmoidInput;
  const LinearOptions gating{{}, options.activation}, plain;
  for (auto first = routes.begin(), end = first; first != routes.end(); first = end) {
    while (end != routes.end() && end->expert == first->expert) ++end;
    const Matrix &gate_and_up = *options.gate_and_up[first->expert],
                 &down = *options.down[first->expert];
    Rows rows{nullptr, int(end - first), in.width}, inner{nullptr, rows.count, down.inputs};
    rows.data = work.routed.reserve<float>(in.count * (rows.stride() + inner.stride()));
    inner.data = rows[rows.count];
    for_each_row(work, rows.count, [&](int row) {
      const float* from = in[first[row].row];
      const float scale = scales_input ? first[row].weight : 1;
      for (int at = 0; at < in.width; at += kWidth) store(rows[row] + at, load(from + at) * scale);
    });
    work.pool.expect(down.data, down.units * down.unit_bytes);
    set.matrix[gate_and_up.format].linear(work, rows, gate_and_up, gating, {}, inner);
    set.matrix[down.format].linear(work, inner, down, plain, {}, rows);
    const auto& scales = options.expert_scales;
    const float factor = options.scale * (scales.empty() ? 1 : scales[first->expert]);
    for_each_row(work, rows.count, [&](int row) {
      float* to = out[first[row].row];
      const float scale = (scales_input ? 1 : first[row].weight) * factor;
      for (int at = 0; at < in.width; at += kWidth)
        store(to + at, load(to + at) + load(rows[row] + at) * scale);
    });
  }
}
