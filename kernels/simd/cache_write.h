// One layer's view of the pages, and writing a step's keys and values into them.

struct LayerPages {
  const Pages& pages;
  const KindBatch& kind;
  int layer;

  // The keys of the group of 16 positions that holds `slot`. Its values follow them.
  INLINE char* group(int span, int head, int slot) const {
    const PageTable& table = kind.tables[span];
    const int entry = table.entry(slot / pages.block);
    const int page = table.pages[entry * kind.pages_per_block + layer / pages.layers];
    return pages.page(page) + (layer % pages.layers * pages.heads + head) * pages.head_bytes +
           slot % pages.block / kLanes * 2 * pages.half_group_bytes;
  }
};

// Normalizes a head, rotates element i with element i + size/2, and pads it with zeros.
// `turn` holds the cosines, then the sines.
INLINE void rotate_head(const float* head, int size, const Norm& norm, const float* turn,
                        float* to) {
  const NormedRow x(head, size, norm);
  float normed[kMaxHead];
  for (int at = 0; at < size; at += kWidth) store(normed + at, x[at]);
  const int half = size / 2;
  for (int at = 0; at < half; at += kWidth) {
    const Vec low = load_within(normed, at, half), high = load_within(normed + half, at, half);
    const Vec cosine = load_within(turn, at, half), sine = load_within(turn + half, at, half);
    store_within(to, at, half, fma(low, cosine, -high * sine));
    store_within(to + half, at, half, fma(high, cosine, low * sine));
  }
  for (int at = size; at % kLanes; ++at) to[at] = 0;
}

// The same, but a head that would stay as it is is not copied.
INLINE const float* prepared_head(const float* head, int size, const Norm& norm, const float* turn,
                                  bool rotates, float* spare) {
  if (!rotates && norm.weights.empty() && size % kLanes == 0) return head;
  rotate_head(head, size, norm, turn, spare);
  return spare;
}

// The bytes of 16 inputs of 16 outputs.
template <class Element>
constexpr int kChunkBytes = kLanes * kLanes * Element::kBytes;

// Where vector `index` of a value's dimensions starts, or of a group's keys.
template <class Element>
INLINE size_t vector_offset(int index) {
  return index / kParts * kChunkBytes<Element> + index % kParts * kWidth * Element::kLaneBytes;
}

// Other rows multiply a value that they do not see by zero, so it has to be finite. That includes
// the slot that shares its words.
template <class Element>
INLINE void write_value(char* chunk, int lane, Vec x) {
  constexpr float kLargest = 0x1.fep127f;
  x = min(max(x, splat(-kLargest)), splat(kLargest));
  if constexpr (kPaired<Element>) {
    char* to = chunk + lane / 2 * 2 * kLanes * Element::kBytes;
    const WordVec bits = to_bfloat(flush_small(x));
    store(to, lane % 2 ? (load<WordVec>(to) & 0xffff) | bits : bits >> 16);
  } else {
    Element::narrow(chunk + lane * kLanes * Element::kBytes, x);
  }
}

// Scales a padded head to the range of int8, and stores the way back in `scales`.
INLINE void fit_to_bytes(float* head, int padded, char* scales, int lane) {
  float largest = 1e-30f;
  Vec peaks = {};
  for (int at = 0; at < padded; at += kWidth) peaks = max_bits(peaks, magnitude(load(head + at)));
  for (int index = 0; index < kWidth; ++index) {
    if (largest == largest && !(peaks[index] <= largest)) largest = peaks[index];  // NaN stays.
  }
  store(scales + lane * sizeof(float), largest / 127);
  for (int at = 0; at < padded; at += kWidth) store(head + at, load(head + at) * (127 / largest));
}

template <class Element>
void write_cache(Workspace& work, Rows qkv, Rows rotation, const AttentionOptions& options,
                 const std::vector<Span>& spans, const KindBatch& kind, const Pages& pages, Rows) {
  const LayerPages layer{pages, kind, options.layer};
  struct Task {
    int span, first, end;
  };
  // Tasks end where groups do, so that no two threads write to one cache line.
  std::vector<Task> tasks;
  for (int index = 0; index < int(spans.size()); ++index) {
    const Span& span = spans[index];
    for (int first = 0; first < span.rows; first = tasks.back().end) {
      const int room = kLanes - (span.first_slot + first) % kLanes;
      tasks.push_back({index, first, std::min(span.rows, first + room)});
    }
  }

  const int size = pages.head_size;
  work.pool.run(tasks.size() * pages.heads, [&](int index, int) {
    const Task& task = tasks[index / pages.heads];
    const Span& span = spans[task.span];
    const int head = index % pages.heads;
    char* keys = layer.group(task.span, head, span.first_slot + task.first);
    char* values = keys + pages.half_group_bytes;
    for (size_t byte = 0; byte < pages.half_group_bytes; byte += 64) prefetch_to_write(keys + byte);
    for (int offset = task.first; offset < task.end; ++offset) {
      const int row = span.first_row + offset, lane = (span.first_slot + offset) % kLanes;
      const float* key = qkv[row] + (options.heads + head) * size;
      const float* value = key + pages.heads * size;
      float rotated[kMaxHead];
      if (offset + 4 < span.rows) {
        prefetch_floats(key + 4 * qkv.stride(), size),
            prefetch_floats(value + 4 * qkv.stride(), size);
      }
      key = prepared_head(key, size, options.key_norm, rotation[row],
                          options.rotates || kScaled<Element>, rotated);
      float scaled[kScaled<Element> ? kMaxHead : 1];
      if constexpr (kScaled<Element>) {
        const int padded = pages.padded_head;
        for (int at = 0; at < padded; at += kWidth)
          store(scaled + at, load_within(value, at, size));
        fit_to_bytes(rotated, padded, keys + padded * kLanes, lane);
        fit_to_bytes(scaled, padded, values + padded * kLanes, lane);
        value = scaled;
      }
      for (int at = 0; at < pages.padded_head; at += kWidth) {
        scatter_inputs<Element>(keys + at * kLanes * Element::kBytes + lane * Element::kLaneBytes,
                                kLanes, load(key + at));
        write_value<Element>(values + vector_offset<Element>(at / kWidth), lane,
                             load_within(value, at, size));
      }
    }
  });
}
