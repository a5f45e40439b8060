// What the run-time code hands to a kernel set. Everything here has been checked by then.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/formats.h"
#include "runtime/platform.h"
#include "runtime/workspace.h"

namespace echoic {

constexpr int kLanes = 16;  // The logical vector width: panels, key groups and row sums.
constexpr int kUnit = 64;   // Matrices and rows are padded to this many columns.
constexpr int kMaxHead = 576;
constexpr int kMaxWidth = 1 << 24;
constexpr int kAxes = 3;  // The most positions that a row has: time, height and width.
constexpr int kMaxTaps = 16;
constexpr int kStateColumns = 32;  // A head's state is stored in parts of so many values.

enum class Activation {
  kNone,
  kSilu,
  kGeluTanh,
  kGelu,
  kQuickGelu,
  kRelu,
  kRelu2,
  kSigmoid,
  kClampedGate
};
constexpr float kGateLimit = 7;  // Of kClampedGate.

struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  size_t stride() const { return round_up(width, kUnit); }
  float* operator[](int row) const { return data + row * stride(); }
};

// A weight matrix, as units of 64 columns. A unit is one stream of 256-byte lines, each with a few
// inputs of all its columns. In a gated matrix, 16 gate columns and 16 up columns alternate.
struct Matrix {
  Format format;
  int inputs;
  int outputs;  // After gating.
  bool gated;
  int padded_inputs;
  int units;
  size_t unit_bytes;
  char* data;
  std::vector<float> bias, scales;  // One per column, or empty.
  std::vector<int> order;           // Which element of a row each input takes. Empty: its own.
  std::shared_ptr<void> owner;
  bool read_only;

  void set_bias(const std::vector<float>& by_row);
  char* unit(int index) const { return data + index * unit_bytes; }
  // The column of a row of the checkpoint's matrix, whose up rows follow its gate rows.
  int column(int row) const {
    if (!gated) return row;
    const int output = row % outputs;
    return output / kLanes * 2 * kLanes + row / outputs * kLanes + output % kLanes;
  }
};

// Rows of a checkpoint's matrix, on their way into a Matrix. They may be unaligned.
struct WeightRows {
  const char* data;
  Format format;
  int first;
  int count;
};

// RMS normalization, or with a bias, layer normalization. Without weights, none.
struct Norm {
  std::vector<float> weights;
  float epsilon = 0;
  std::vector<float> bias = {};
};

// What an adapter adds to a matrix's product: B (scales * A x). Both come in pairs of vectors.
struct LowRank {
  static constexpr int kRanks = 4;
  // For 16 columns of the matrix, a pair for each two of the ranks that are not all zero there.
  struct Panel {
    int first, end;
    char* b;
  };
  Format format;
  int rank;  // Padded to kRanks.
  std::vector<float> scales;
  char* a = nullptr;  // [rank / kRanks][input / 32][rank % kRanks], each a pair.
  std::vector<Panel> panels = {};
};

struct AdaptedRow {
  const LowRank* change;  // Null in a row without one.
  float* shrunk;          // scales * A x.
};

struct LinearOptions {
  Norm norm;
  Activation activation = Activation::kNone;
  float soft_cap = 0;
  const AdaptedRow* adapted = nullptr;  // For each row of the present call, if any has an adapter.
};

struct ElementwiseOptions {
  Norm norm;
  int groups = 1;  // Parts of a row that are normalized apart.
  Activation activation = Activation::kNone;
  float scale = 1;
};

// How router logits become weights. All weigh an expert's output, but for kSigmoidInput.
enum class Routing { kSoftmax, kSoftmaxOfChosen, kSigmoidInput, kSigmoid, kSigmoidOfChosen };

struct ExpertOptions {
  std::vector<std::shared_ptr<Matrix>> gate_and_up, down;
  int chosen;  // For each row.
  Routing routing;
  Activation activation;
  std::vector<float> choice_bias = {};  // Added to sigmoids for the choice alone.
  float epsilon = 0;                    // Added to the sum of the chosen sigmoids.
  float scale = 1;
  std::vector<float> expert_scales = {};
  int groups = 1, chosen_groups = 1;  // A group is worth the sum of its two best sigmoids.
};

// The KV cache. A page holds, for each of its layers and heads, groups of 16 positions:
// keys as [dimension][position], then values as [dimension / 16][position][dimension % 16].
// In bf16, two dimensions of a key, or two positions of a value, share a word.
// In int8, the keys and the values are each followed by a float scale for each position.
struct Pages {
  // With a `pool`, it is that one's pages in another shape, which may leave their ends unused.
  Pages(Format format, int count, int layers, int heads, int head_size, int block,
        const Pages* pool = nullptr);

  Format format;
  int count, layers, heads, head_size, block;
  int padded_head;
  size_t half_group_bytes;  // The keys, or the values, of one group.
  size_t head_bytes;
  size_t page_bytes;
  std::shared_ptr<Mapping> memory;
  char* data;

  char* page(int index) const { return data + index * page_bytes; }
};

// A row sees keys [0, lead_end) with its query rotated at lead_position, and keys [begin, end).
struct Keys {
  int lead_end, begin, end, lead_position;
};

// A sequence's pages, block after block. `gap_blocks` blocks from `gap_start` on are left out.
struct PageTable {
  std::vector<int> pages;
  int gap_start, gap_blocks;

  int entry(int block) const { return block < gap_start ? block : block - gap_blocks; }
};

// Consecutive rows that belong to one sequence, from its slot `first_slot` on.
struct Span {
  int first_row, first_slot, rows;
};

// What the layers of one attention kind share in a step.
struct KindBatch {
  std::vector<Keys> keys;         // Per row.
  std::vector<PageTable> tables;  // Per span.
  int pages_per_block;
};

// Rows without padding.
struct Features {
  const float* data = nullptr;
  int count = 0, width = 0;
  const float* operator[](size_t row) const { return data + row * width; }
};

// One head of one row, whose probabilities in a layer of cross-attention are wanted.
struct Watch {
  int row, layer, head;
};

// A sequence's state: floats that run on through these pages. At slot 0 it is zero, and is not
// read.
struct StateTable {
  std::vector<int> pages;
  // In order: after so many of the span's rows, the state is written to these pages.
  std::vector<std::pair<int, std::vector<int>>> saves;
};

void read_state(const Pages&, const std::vector<int>& pages, size_t first, float* to, size_t count);
void write_state(const Pages&, const std::vector<int>& pages, size_t first, const float* from,
                 size_t count);

// Its state is its latest inputs, as padded rows.
struct ConvolutionOptions {
  size_t offset;  // Of its floats in a state.
  int taps;
  std::vector<float> weights,
      bias;  // [channel][tap] when recorded, and [tap][channel] in a kernel.
  Activation activation;
};

// The gated delta rule, or Mamba-2. `graph/ops.py` has the formulas.
struct RecurrenceOptions {
  size_t offset;
  bool delta;
  int heads, groups, key_size, value_size;
  bool tiled;
  std::vector<float> rates, step_bias, skip;
};

class Adapter;

struct Batch {
  // There is one position for each token, or kAxes runs of that many.
  std::vector<int> tokens, positions, output_rows;
  std::vector<Span> spans;
  std::vector<KindBatch> kinds;
  Features features = {};
  std::vector<int> feature_rows = {};
  std::vector<Watch> watches = {};
  Rows probabilities = {};                              // A row for each watch.
  std::vector<StateTable> states = {};                  // Per span.
  std::vector<std::shared_ptr<Adapter>> adapters = {};  // None, or per span. Some may be null.
};

struct AttentionOptions {
  int kind, layer;  // `layer` counts within the kind.
  int heads;
  float scale;
  float soft_cap = 0;
  Norm query_norm, key_norm;
  // For each head, what is added to a score from D keys before the query to D after, and beyond.
  std::vector<float> bias = {};
  std::vector<float> sink_logits = {};  // For each head, a score that has no value.
  bool rotates = true;                  // Not if all frequencies are zero.
};

// A rotation row holds cosines and sines at the row's position, then the same at its lead position,
// then a factor for the query.
constexpr int rotation_width(int head_size) { return 2 * head_size + 1; }

struct Draw {
  int row;
  float temperature;  // 0 takes the largest logit.
  int top_k;          // 0 is no limit.
  float top_p, min_p;
  uint64_t seed, choice, position;
  bool write_back;  // Leave the logits that were drawn from in the row.
};

struct Score {
  float logprob;
  int rank;
  std::vector<int> top_tokens;
  std::vector<float> top_logprobs;
};

struct LinearJob {
  Rows in;
  const Matrix* matrix;
  Rows residual, out;
};

struct MatrixKernels {
  void (*pack)(Workspace&, const WeightRows&, Matrix&);  // From floats, or from its own blocks.
  void (*embed)(Workspace&, const Matrix&, const int* tokens, float scale, Rows out);
  // Several matrices of one format share the threads, as one list of tasks.
  void (*linear)(Workspace&, const LinearJob* jobs, int count, const LinearOptions&);
};

using AttentionKernel = void (*)(Workspace&, Rows qkv, Rows rotation, const AttentionOptions&,
                                 const std::vector<Span>&, const KindBatch&, const Pages&,
                                 Rows out);
struct AttentionKernels {
  AttentionKernel write, attend;
  void (*watch)(Workspace&, Rows queries, Rows rotation, const AttentionOptions&, const Batch&,
                const Pages&);
};

// An array with an element for each format.
template <class T>
struct ByFormat {
  T& operator[](Format format) { return items[int(format)]; }
  const T& operator[](Format format) const { return items[int(format)]; }
  T items[kFormats];
};

struct KernelSet {
  const char* name;
  ByFormat<MatrixKernels> matrix;
  ByFormat<AttentionKernels> attention;
  void (*elementwise)(Workspace&, Rows in, const ElementwiseOptions&, Rows multiplier,
                      Rows residual, Rows out);
  void (*experts)(const KernelSet&, Workspace&, Rows in, Rows router, const ExpertOptions&,
                  Rows residual, Rows out);
  void (*shrink)(Workspace&, Rows in, const Norm&, const std::vector<AdaptedRow>&);
  void (*convolve)(Workspace&, Rows in, const ConvolutionOptions&, const Batch&, const Pages&,
                   Rows out);
  void (*recur)(Workspace&, Rows in, Rows gates, const RecurrenceOptions&, const Batch&,
                const Pages&, Rows out);
  // A row with NaN, +infinity or no finite logit gives token -1.
  void (*sample)(Workspace&, Rows logits, const std::vector<Draw>&, int* tokens);
  // Each score's `top_tokens` and `top_logprobs` come with the wanted length.
  void (*score)(Workspace&, Rows logits, const int* rows, const int* tokens, std::vector<Score>&);
  uint32_t (*read_memory)(const char* data, size_t bytes, int streams, bool ask_ahead);
  ByFormat<double (*)(int rounds, float& result)> multiply_add;
};

}  // namespace echoic
