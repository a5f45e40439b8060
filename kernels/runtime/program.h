#pragma once

#include <atomic>
#include <functional>

#include "runtime/adapter.h"
#include "runtime/batch_rules.h"
#include "runtime/device.h"

namespace echoic {

struct Rope {
  std::vector<double> frequencies;  // Radians per position, one for each pair of dimensions.
  std::vector<int> axes;            // Which of a row's positions each pair turns by. Empty: all 0.
  double amplitude = 1;
  // Queries grow by query_growth * log(1 + floor((position + growth_offset) / growth_period)).
  double query_growth = 0;
  int growth_period = 1, growth_offset = 1;
};

// A forward pass, recorded once and replayed for every batch. Tensors are numbers. A recording
// holds their widths, but neither their row counts nor their data.
class Program {
 public:
  static constexpr int kNone = -1;

  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  // The batch's features, which must have a row for each token.
  int features(int width);
  // The tokens' rows of the table. The batch's `feature_rows` may take its features instead.
  int embed(std::shared_ptr<Matrix> table, float scale, bool takes_media = true);
  // Some columns of the features in the batch's `feature_rows`, and zeros in the other rows.
  int media_columns(int start, int width);
  // The table's rows by position.
  int embed_positions(std::shared_ptr<Matrix> table, int offset);
  int elementwise(int in, ElementwiseOptions options, int multiplier, int residual);
  int linear(int in, std::shared_ptr<Matrix> matrix, LinearOptions options, int residual);
  int experts(int in, int router, ExpertOptions options, int residual);
  int rotation(Rope rope, int kind);
  // Writes the keys and values that `in` has, and attends with the queries that it has.
  int attention(int in, int rotation, AttentionOptions options, std::shared_ptr<Pages> pages,
                bool watched);
  // These two keep a state in the pool, and take all of a batch's rows at once.
  int convolution(int in, ConvolutionOptions options, std::shared_ptr<Pages> pool);
  int recurrence(int in, int gates, RecurrenceOptions options, std::shared_ptr<Pages> pool);
  int columns(int in, int start, int width);
  int pick(int in, std::vector<int> places);
  // The same values for each row of `in`.
  int constant(int in, std::vector<float> values);
  int clamp(int in, float least, float most);
  // The tensors' rows, side by side.
  int concatenate(std::vector<int> parts);
  // For each row, `width` numbers of the rows end to end, from `start` past its own first one.
  int unfold(int in, int start, int width);
  // Whisper's features, from rows of samples that are each a few hops long.
  int log_mel(int in, const std::vector<float>& filters);
  // Each `count` neighbouring rows, side by side as one.
  int join_rows(int in, int count);
  // The rows that the batch wants logits for.
  int output_rows(int in);
  // Ends the recording. The results are written straight into the caller's arrays.
  void finish(std::vector<int> results);

  // Returns false if it was cancelled.
  bool run(Batch batch, const std::vector<Rows>& results);
  // The same in instalments. The batch's features and the results must live until the end.
  void start(Batch batch, const std::vector<Rows>& results);
  // Works for about so long, and returns whether it has reached the end.
  bool resume(double seconds);
  // Abandons a run, and gives back the memory of a large one.
  void stop();
  // Ends the present run at the next op, and every later one at once. For any thread.
  void cancel() { cancelled_ = true; }
  int result_width(size_t index) const;

 private:
  static constexpr int kOutputRows = 0;
  struct Tensor {
    int width;
    int tokens_per_row;  // Or kOutputRows.
    bool attends;        // A row costs more in a longer sequence.
    int last_use;
    int buffer = 0;
    bool rotates = false;
  };
  // Computes the rows of the present slice.
  using Op = std::function<void(Rows out)>;

  Tensor use(int tensor);
  void use_residual(int residual, int width, int tokens_per_row);
  void use_state(std::shared_ptr<Pages> pool, size_t offset, size_t floats);
  int record(int width, int tokens_per_row, Op op, bool attends = false);
  Rows slice(int tensor) const;
  // With `for_outputs`, each starts at its first output row.
  std::vector<Span> sliced_spans(bool for_outputs) const;
  // The output rows, back in their places. The other rows hold anything.
  int spread_rows(int in);
  void overlay(int start, Rows out) const;
  // Shrinks the slice's rows whose adapters change this matrix. Null if there are none.
  const AdaptedRow* adapt(int in, const Matrix& matrix, const Norm& norm);
  void run_slice(int most_rows);

  std::shared_ptr<Device> device_;
  std::vector<Op> ops_;  // Op i makes tensor i.
  std::vector<Tensor> tensors_;
  std::vector<const Matrix*> matrices_;  // In the order of their use.
  std::vector<int> results_;
  bool ended_ = false;
  std::atomic<bool> cancelled_{false};
  BatchRules rules_;

  // The present run.
  Batch batch_;
  std::vector<Scratch> buffers_;
  std::vector<Rows> rows_;
  std::vector<const Adapter*> token_adapters_;
  std::vector<AdaptedRow> adapted_;
  size_t next_op_ = SIZE_MAX;
  int first_row_ = 0, row_count_ = 0;
};

}  // namespace echoic
