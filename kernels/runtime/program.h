#pragma once

#include <atomic>
#include <functional>

#include "runtime/device.h"

namespace echoic {

struct Rope {
  std::vector<double> frequencies;  // Radians per position, one for each pair of dimensions.
  double amplitude = 1;
  // Queries grow by query_growth * log(1 + floor((position + 1) / growth_period)).
  double query_growth = 0;
  int growth_period = 1;
};

// A forward pass, recorded once and replayed for every batch. Tensors are numbers. A recording
// holds their widths, but neither their row counts nor their data.
class Program {
 public:
  static constexpr int kNone = -1;

  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  int embed(std::shared_ptr<Matrix> table, float scale);
  int norm(int in, Norm norm, int residual);
  int linear(int in, std::shared_ptr<Matrix> matrix, LinearOptions options, int residual);
  int experts(int in, int router, ExpertOptions options, int residual);
  int rotation(Rope rope, int kind);
  int attention(int qkv, int rotation, AttentionOptions options, std::shared_ptr<Pages> pages);
  // The rows that the batch wants logits for.
  int output_rows(int in);
  // Ends the recording. `result` is written straight into the caller's array.
  void finish(int result);

  // Returns false if it was cancelled.
  bool run(const Batch& batch, Rows result);
  // Ends the present run at the next op, and every later one at once. For any thread.
  void cancel() { cancelled_ = true; }
  int result_width() const;

 private:
  struct Tensor {
    int width;
    bool outputs_only;
    int last_use;
    int buffer = 0;
  };
  using Op = std::function<void(const Batch&, Rows out)>;

  const Tensor& use(int tensor);
  void use_residual(int residual, int width, bool outputs_only);
  int record(int width, bool outputs_only, Op op);
  Rows rows(int tensor) const { return tensor == kNone ? Rows{} : rows_[tensor]; }
  void check(const Batch& batch) const;

  std::shared_ptr<Device> device_;
  std::vector<Op> ops_;  // Op i makes tensor i.
  std::vector<Tensor> tensors_;
  std::vector<const Matrix*> matrices_;  // In the order of their use.
  std::vector<Scratch> buffers_;
  std::vector<Rows> rows_;
  int result_ = kNone;
  std::atomic<bool> cancelled_{false};

  // What a batch must respect.
  int vocabulary_ = INT32_MAX;
  std::shared_ptr<Pages> pages_;
  std::vector<int> kind_layers_;
};

}  // namespace echoic
