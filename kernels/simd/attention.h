// Paged attention, for prompts and decoding alike.
//
// Keys are cut into segments at fixed absolute positions. A row's softmax and weighted values are
// computed for each segment alone, and the segments are merged in order. One thread may do all of
// that, or many may share the segments: the operations are the same.

constexpr int kSegment = 256;
constexpr int kSegmentGroups = kSegment / kLanes;
constexpr int kQueriesPerItem = 96;
constexpr int kFewThreads = 4;  // For so few, reading keys twice costs more than an idle thread.

struct KeyRange {
  int begin, end;

  INLINE bool empty() const { return begin >= end; }
  INLINE KeyRange within(KeyRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  INLINE KeyRange joined(KeyRange other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

template <class Element>
class Attention {
 public:
  Attention(Rows qkv, Rows rotation, const AttentionOptions& options, const LayerPages& layer,
            Rows out)
      : qkv_(qkv),
        rotation_(rotation),
        options_(options),
        layer_(layer),
        out_(out),
        size_(layer.pages.head_size),
        padded_(layer.pages.padded_head),
        sharing_(options.heads / layer.pages.heads),
        stride_(padded_ + kLanes) {}

  void run(Workspace& work, const std::vector<Span>& spans) {
    const std::vector<Item> items = spread_items(spans, work.pool.size());
    int queries = 0;
    for (const Item& item : items) queries = std::max(queries, item.queries);
    const size_t state_floats = size_t(queries) * stride_;
    const size_t floats =
        2 * state_floats + size_t(queries + kTileRows) * padded_ + kTileRows * (kSegment + kUnit);

    std::vector<Piece> pieces;
    std::vector<int> starts;
    if (work.pool.size() > 1 && int(items.size()) < 4 * work.pool.size()) {
      for (int index = 0; index < int(items.size()); ++index) {
        starts.push_back(pieces.size());
        for_each_piece(items[index], [&](bool lead, int first_key) {
          pieces.push_back({index, lead, first_key});
        });
      }
      starts.push_back(pieces.size());
    }

    if (work.is_noting) work.note(std::max(items.size(), pieces.size()), bytes_read(items));
    if (pieces.size() <= items.size()) {
      work.run(items.size(), floats, [&](int index, float* memory) {
        const Item& item = items[index];
        float *state = memory, *part = state + state_floats, *packed = part + state_floats;
        clear(item, state);
        int packed_for = -1;
        for_each_piece(item, [&](bool lead, int first_key) {
          if (packed_for != lead) pack_queries(item, lead, packed);
          packed_for = lead;
          attend(item, lead, first_key, packed, part);
          merge(item, part, state);
        });
        finish(item, state);
      });
      return;
    }

    // Too few items to keep the threads busy, so they share the segments.
    float* parts = work.shared.reserve<float>(pieces.size() * state_floats);
    work.run(pieces.size(), floats, [&](int index, float* packed) {
      const Piece& piece = pieces[index];
      pack_queries(items[piece.item], piece.lead, packed);
      attend(items[piece.item], piece.lead, piece.first_key, packed, parts + index * state_floats);
    });
    work.run(items.size(), floats, [&](int index, float* state) {
      clear(items[index], state);
      for (int piece = starts[index]; piece < starts[index + 1]; ++piece) {
        merge(items[index], parts + piece * state_floats, state);
      }
      finish(items[index], state);
    });
  }

  static constexpr size_t kScoreFloats = kMaxHead + kSegment + 16 * kUnit;

  // One head's scores, for a row whose keys start at 0 and whose heads share none.
  void score_row(int span, int row, int head, float* memory, float* to) const {
    const Item item{span, head, row, 1, 0};
    const int end = keys_of(row, false).end;
    pack_queries(item, false, memory);
    for (int first_key = 0; first_key < end; first_key += kSegment) {
      const int count = std::min(kSegment, end - first_key);
      Groups groups;
      find_groups(item, false, first_key, groups);
      score_keys<1>(memory, groups, {0, count}, memory + kMaxHead);
      std::copy_n(memory + kMaxHead, count, to + first_key);
    }
  }

 private:
  static constexpr int kSlot = kLanes * sizeof(float);  // Scores become weights in place.
  static constexpr int kPairBytes = 2 * kLanes * Element::kBytes;
  static constexpr float kLightest = -34;  // Keeps weights above kSmallestBfloat.

  // Some rows of one sequence, times the query heads that share one KV head.
  struct Item {
    int span, head, first_row, queries, first_slot;
  };
  struct Piece {
    int item;
    bool lead;
    int first_key;
  };
  // A query's state is its weighted values, then these two.
  INLINE float& peak(float* state) const { return state[padded_]; }
  INLINE float& total(float* state) const { return state[padded_ + 1]; }

  // With too few pieces for the threads, the heads that share keys become items of their own.
  std::vector<Item> spread_items(const std::vector<Span>& spans, int threads) {
    for (const int all = sharing_;; sharing_ = all / splits_) {
      std::vector<Item> items = make_items(spans);
      if (splits_ == all || int(items.size()) >= 4 * threads || threads <= kFewThreads)
        return items;
      int pieces = 0;
      for (const Item& item : items) for_each_piece(item, [&](bool, int) { ++pieces; });
      if (4 * pieces >= 3 * round_up(pieces, threads)) return items;
      while (all % ++splits_) {
      }
    }
  }

  size_t bytes_read(const std::vector<Item>& items) const {
    size_t keys = 0;
    for (const Item& item : items)
      keys += keys_of_item(item, false).end - keys_of_item(item, false).begin;
    return keys * 2 * padded_ * Element::kBytes / splits_;
  }

  std::vector<Item> make_items(const std::vector<Span>& spans) const {
    std::vector<Item> items;
    for (int index = 0; index < int(spans.size()); ++index) {
      const Span& span = spans[index];
      const int rows = std::max(1, kQueriesPerItem / sharing_);
      for (int first = 0; first < span.rows; first += rows) {
        for (int head = 0; head < layer_.pages.heads * splits_; ++head) {
          const int queries = std::min(rows, span.rows - first) * sharing_;
          items.push_back({index, head, span.first_row + first, queries, span.first_slot + first});
        }
      }
    }
    return items;
  }

  INLINE KeyRange keys_of(int row, bool lead) const {
    const Keys& keys = layer_.kind.keys[row];
    return lead ? KeyRange{0, keys.lead_end} : KeyRange{keys.begin, keys.end};
  }

  INLINE KeyRange keys_of_item(const Item& item, bool lead) const {
    KeyRange all{0, 0};
    for (int row = 0; row * sharing_ < item.queries; ++row) {
      all = all.joined(keys_of(item.first_row + row, lead));
    }
    return all;
  }

  template <class Body>
  INLINE void for_each_piece(const Item& item, const Body& body) const {
    for (const bool lead : {true, false}) {
      const KeyRange keys = keys_of_item(item, lead);
      if (keys.empty()) continue;
      for (int key = keys.begin / kSegment * kSegment; key < keys.end; key += kSegment)
        body(lead, key);
    }
  }

  void pack_queries(const Item& item, bool lead, float* packed) const {
    const RowTiles tiles(item.queries, kTileRows);
    for (int row = item.first_row; row < item.first_row + item.queries / sharing_; ++row) {
      prefetch_floats(qkv_[row] + item.head * sharing_ * size_, sharing_ * size_);
      if (options_.rotates) prefetch_floats(rotation_[row] + lead * size_, size_);
    }
    for (int query = 0; query < item.queries; ++query) {
      const int row = item.first_row + query / sharing_, tile = query / tiles.height;
      const float* head = qkv_[row] + (item.head * sharing_ + query % sharing_) * size_;
      float rotated[kMaxHead];
      head = prepared_head(head, size_, options_.query_norm, rotation_[row] + lead * size_,
                           options_.rotates, rotated);
      const float scale = options_.scale * rotation_[row][2 * size_];
      float* to = packed + tiles.first(tile) * padded_ + query % tiles.height * kLanes;
      for (int at = 0; at < padded_; at += kWidth) {
        Element::put_left(reinterpret_cast<char*>(to + at / kLanes * kLanes * tiles.size(tile)),
                          at / kWidth % kParts, as_operand<Element>(load(head + at) * scale));
      }
    }
  }

  // The groups of one segment, and of the next, by their number within this one.
  struct Groups {
    const char* keys[2 * kSegmentGroups];
  };

  INLINE void find_groups(const Item& item, bool lead, int first_key, Groups& groups) const {
    const KeyRange mapped = keys_of_item(item, lead);
    for (int group = 0; group < 2 * kSegmentGroups; ++group) {
      const int slot = first_key + group * kLanes;
      groups.keys[group] =
          group > 0 && slot >= mapped.end
              ? groups.keys[group - 1]
              : layer_.group(item.span, item.head / splits_, std::max(slot, mapped.begin));
    }
  }

  void attend(const Item& item, bool lead, int first_key, float* packed, float* part) const {
    const KeyRange segment{first_key, first_key + kSegment};
    Groups groups;
    find_groups(item, lead, first_key, groups);
    float* scores = packed + item.queries * padded_;
    const RowTiles tiles(item.queries, kTileRows);
    for (int tile = 0; tile < tiles.count; ++tile) {
      KeyRange seen[kTileRows], all{0, 0};
      for (int i = 0; i < tiles.size(tile); ++i) {
        const int row = item.first_row + (tiles.first(tile) + i) / sharing_;
        const KeyRange keys = keys_of(row, lead).within(segment);
        seen[i] = {keys.begin - first_key, keys.end - first_key};
        all = all.joined(seen[i]);
      }
      float* states = part + tiles.first(tile) * stride_;
      if (all.empty()) {
        for (int i = 0; i < tiles.size(tile); ++i) total(states + i * stride_) = 0;
        continue;
      }
      with_rows<kTileRows>(tiles.size(tile), [&](auto rows) {
        score_keys<rows>(packed + tiles.first(tile) * padded_, groups, all, scores);
      });
      for (int i = 0; i < tiles.size(tile); ++i) {
        if (!options_.bias.empty()) {
          const int query = tiles.first(tile) + i;
          add_bias(scores + i * kLanes, tiles.size(tile) * kLanes, all,
                   item.head * sharing_ + query % sharing_,
                   first_key - item.first_slot - query / sharing_);
        }
        mask(scores + i * kLanes, tiles.size(tile) * kLanes, all, seen[i], states + i * stride_);
      }
      for (int i = 0; i < tiles.size(tile); ++i) {
        exponentiate(scores + i * kLanes, tiles.size(tile) * kLanes, groups, all,
                     states + i * stride_);
      }
      with_rows<kTileRows>(tiles.size(tile),
                           [&](auto rows) { weigh_values<rows>(scores, groups, all, states); });
    }
  }

  // Scores are laid out as a left operand: [group][query][16].
  template <int kRows>
  NOINLINE void score_keys(const float* queries, const Groups& groups, KeyRange keys,
                           float* scores) const {
    constexpr int kVectors = tile_vectors(kRows);
    const size_t half_group = layer_.pages.half_group_bytes;
    const size_t key_bytes = padded_ * kLanes * Element::kBytes;
    const int end = ceil_div(keys.end, kLanes) * kParts;
    for (int first = keys.begin / kLanes * kParts; first < end; first += kVectors) {
      const char* right[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int index = std::min(first + v, end - 1);
        right[v] = groups.keys[index / kParts] + vector_offset<Element>(index % kParts);
      }
      Tile<kRows, kVectors> tile;
      tile.clear();
      const char* left = reinterpret_cast<const char*>(queries);
      for (size_t at = 0; at < key_bytes; at += kChunkBytes<Element>, left += kRows * kSlot) {
        tile.template add_chunk<Element, kSlot, kLanes>(left, right, at, [&](int pair) {
          // Few rows mean decoding, which waits for memory: ask for these keys' values.
          if constexpr (kRows < kTileRows) {
            UNROLL for (int v = 0; v < kVectors; v += kParts)
                prefetch(right[v] + at + pair * kPairBytes + half_group);
          }
        });
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = scores + (first + v) / kParts * kRows * kLanes + (first + v) % kParts * kWidth;
        if constexpr (kScaled<Element>) {
          const int index = std::min(first + v, end - 1);
          const Vec scales =
              load(groups.keys[index / kParts] + key_bytes + index % kParts * sizeof(Vec));
          UNROLL for (int row = 0; row < kRows; ++row) tile.sums[row][v] *= scales;
        }
        UNROLL for (int row = 0; row < kRows; ++row) store(to + row * kLanes, tile.sums[row][v]);
      }
    }
  }

  // `distance` is that of the segment's first key from the query.
  void add_bias(float* scores, int group_stride, KeyRange keys, int head, int distance) const {
    const int size = options_.bias.size() / options_.heads, reach = size / 2;
    const float* bias = options_.bias.data() + head * size + reach;
    for (int group = keys.begin / kLanes; group * kLanes < keys.end; ++group) {
      UNROLL for (int part = 0; part < kParts; ++part) {
        const int first = distance + group * kLanes + part * kWidth;
        float lanes[kWidth];
        const bool inside = first >= -reach && first + kWidth <= reach + 1;
        if (!inside) {
          for (int lane = 0; lane < kWidth; ++lane)
            lanes[lane] = bias[std::clamp(first + lane, -reach, reach)];
        }
        float* at = scores + group * group_stride + part * kWidth;
        store(at, load(at) + load(inside ? bias + first : lanes));
      }
    }
  }

  // Hides the keys of `all` that one query does not see, and finds its highest score.
  INLINE void mask(float* scores, int group_stride, KeyRange all, KeyRange seen,
                   float* state) const {
    const int first = all.begin / kLanes, end = ceil_div(all.end, kLanes);
    const float cap = options_.soft_cap;
    Vec peaks[kParts];
    UNROLL for (int part = 0; part < kParts; ++part) peaks[part] = splat(-kInfinity);
    const auto visit = [&](int begin, int stop, bool edge) {
      for (int group = begin; group < stop; ++group) {
        UNROLL for (int part = 0; part < kParts; ++part) {
          float* at = scores + group * group_stride + part * kWidth;
          Vec x = load(at);
          if (edge) {
            const IntVec key = lane_numbers() + (group * kLanes + part * kWidth);
            if (cap != 0) x = soft_cap(x, cap);
            x = (WordVec)(key - seen.begin) < unsigned(std::max(0, seen.end - seen.begin))
                    ? x
                    : splat(-kInfinity);
            store(at, x);
          }
          peaks[part] = max(peaks[part], x);
        }
      }
    };
    const int inner = std::clamp(cap != 0 ? end : ceil_div(seen.begin, kLanes), first, end);
    const int inner_end = std::clamp(seen.end / kLanes, inner, end);
    visit(first, inner, true);
    visit(inner, inner_end, false);
    visit(inner_end, end, true);
    peak(state) = seen.empty() ? 0 : max_lanes(peaks);
  }

  // Turns one query's scores into weights.
  INLINE void exponentiate(float* scores, int group_stride, const Groups& groups, KeyRange all,
                           float* state) const {
    const float highest = peak(state);
    Vec totals[kParts] = {};
    for (int group = all.begin / kLanes; group * kLanes < all.end; ++group) {
      UNROLL for (int part = 0; part < kParts; ++part) {
        float* slot = scores + group * group_stride;
        const Vec x = load(slot + part * kWidth) - highest;
        const Vec weight = kPaired<Element> ? rough_exp(x, kLightest) : exp(x, kLightest);
        Vec factor = weight;
        if constexpr (kScaled<Element>) {  // The scale of a hidden slot may be anything.
          const char* scales =
              groups.keys[group] + layer_.pages.half_group_bytes + padded_ * kLanes;
          factor = weight == 0 ? weight : weight * load(scales + part * sizeof(Vec));
        }
        Element::put_left(reinterpret_cast<char*>(slot), part, factor);
        totals[part] += weight;
      }
    }
    total(state) = sum_lanes(totals);
  }

  // Reads no slot outside `keys`: a recycled page may hold anything there.
  template <int kRows>
  NOINLINE void weigh_values(const float* weights, const Groups& groups, KeyRange keys,
                             float* states) const {
    constexpr int kVectors = tile_vectors(kRows);
    const size_t half_group = layer_.pages.half_group_bytes;
    const int vectors = padded_ / kWidth;
    for (int first = 0; first < vectors; first += kVectors) {
      Tile<kRows, kVectors> tile;
      tile.clear();
      size_t offsets[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        offsets[v] = vector_offset<Element>(std::min(first + v, vectors - 1));
      }
      for (int group = keys.begin / kLanes; group * kLanes < keys.end; ++group) {
        const char* right[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) right[v] =
            groups.keys[group] + half_group + offsets[v];
        const char* left = reinterpret_cast<const char*>(weights) + group * kRows * kSlot;
        const KeyRange lanes =
            KeyRange{keys.begin - group * kLanes, keys.end - group * kLanes}.within({0, kLanes});
        if (lanes.end - lanes.begin == kLanes) {
          const char* next_keys = groups.keys[group + kSegmentGroups];
          tile.template add_chunk<Element, kSlot, kLanes>(left, right, 0, [&](int pair) {
            if constexpr (kRows < kTileRows) {
              UNROLL for (int v = 0; v < kVectors; v += kParts)
                  prefetch(next_keys + offsets[v] + pair * kPairBytes);
            }
          });
        } else if constexpr (kPaired<Element>) {
          for (int pair = lanes.begin / 2; 2 * pair < lanes.end; ++pair) {
            tile.template add_pair<Element, kSlot, kLanes>(left, right, 0, pair);
          }
        } else {
          for (int lane = lanes.begin; lane < lanes.end; ++lane) {
            tile.template add_input<Element, kSlot, kLanes>(left, right, 0, lane);
          }
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = states + std::min(first + v, vectors - 1) * kWidth;
        UNROLL for (int row = 0; row < kRows; ++row) store(to + row * stride_, tile.sums[row][v]);
      }
    }
  }

  INLINE void clear(const Item& item, float* states) const {
    for (int query = 0; query < item.queries; ++query) total(states + query * stride_) = 0;
  }

  void merge(const Item& item, float* part, float* state) const {
    for (int query = 0; query < item.queries; ++query, part += stride_, state += stride_) {
      if (total(part) == 0) continue;  // The query sees no key of this segment.
      if (total(state) == 0) {
        for (int at = 0; at < stride_; at += kWidth) store(state + at, load(part + at));
        continue;
      }
      const float highest = std::max(peak(state), peak(part));
      const Vec kept = exp(splat(peak(state) - highest)), added = exp(splat(peak(part) - highest));
      for (int at = 0; at < padded_; at += kWidth) {
        store(state + at, fma(load(part + at), added, load(state + at) * kept));
      }
      total(state) = total(state) * kept[0] + total(part) * added[0];
      peak(state) = highest;
    }
  }

  void finish(const Item& item, float* state) const {
    for (int query = 0; query < item.queries; ++query, state += stride_) {
      const int head = item.head * sharing_ + query % sharing_;
      float* to = out_[item.first_row + query / sharing_] + head * size_;
      if (!options_.sink_logits.empty())
        total(state) += exp(options_.sink_logits[head] - peak(state));
      const float scale = 1 / total(state);
      for (int at = 0; at < size_; at += kWidth)
        store_within(to, at, size_, load(state + at) * scale);
    }
  }

  const Rows qkv_, rotation_;
  const AttentionOptions& options_;
  const LayerPages& layer_;
  const Rows out_;
  const int size_, padded_;
  int sharing_, splits_ = 1;  // An item's query heads, and the items that share one KV head.
  const int stride_;
};

template <class Element>
void attend(Workspace& work, Rows qkv, Rows rotation, const AttentionOptions& options,
            const std::vector<Span>& spans, const KindBatch& kind, const Pages& pages, Rows out) {
  const LayerPages layer{pages, kind, options.layer};
  Attention<Element>(qkv, rotation, options, layer, out).run(work, spans);
}
