// The probabilities of some heads of cross-attention, from which words get their times.

template <class Element>
void watch(Workspace& work, Rows queries, Rows rotation, const AttentionOptions& options,
           const Batch& batch, const Pages& pages) {
  const LayerPages layer{pages, batch.kinds[options.kind], options.layer};
  const Attention<Element> attention(queries, rotation, options, layer, {});
  work.run(batch.watches.size(), attention.kScoreFloats, [&](int index, float* memory) {
    const Watch& wanted = batch.watches[index];
    if (wanted.layer != options.layer) return;
    int span = 0;
    while (batch.spans[span].first_row + batch.spans[span].rows <= wanted.row) ++span;
    float* row = batch.probabilities[index];
    attention.score_row(span, wanted.row, wanted.head, memory, row);
    const int size = layer.kind.keys[wanted.row].end;
    const float peak = row_peak(row, size);
    const float total = sum_over(0, size, [&](int at) {
      const Vec weight = exp(load_within(row, at, size, -kInfinity) - peak);
      store(row + at, weight);
      return weight;
    });
    for (int at = 0; at < size; at += kWidth) store(row + at, load(row + at) / total);
  });
}
