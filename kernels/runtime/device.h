#pragma once

#include <mutex>
#include <string>

#include "runtime/types.h"

namespace echoic {

// The kernel sets that this processor can run, best first. `portable` is last.
const std::vector<KernelSet>& supported_sets();
const KernelSet& find_set(const std::string& name);

// Whether the set gives `portable`'s results on a tiny model.
bool agrees_with_portable(const KernelSet& set);
// The logits, draws and scores of such a model, with widths and lengths that grow with `size`.
std::vector<float> probe(const KernelSet& set, int size);

// A matrix's memory and scales, which were packed earlier and are only read.
struct Packed {
  const char* data;
  size_t bytes;
  std::vector<float> scales;
  std::shared_ptr<void> owner;
};

// A kernel set with its threads and its weights' memory. Each method checks its arguments.
class Device {
 public:
  Device(const KernelSet& set, int threads);

  std::shared_ptr<Matrix> new_matrix(Format format, int outputs, int inputs, bool gated,
                                     const std::vector<float>& bias, std::vector<int> order = {},
                                     const Packed* packed = nullptr);
  void pack(Matrix& matrix, const WeightRows& rows, size_t bytes);
  std::vector<int> sample(Rows logits, const std::vector<Draw>& draws);
  std::vector<Score> score(Rows logits, const std::vector<int>& rows,
                           const std::vector<int>& tokens, const std::vector<int>& top);

  // Bytes, and arithmetic operations, a second on all threads.
  double measure_bandwidth(const Mapping& memory, int streams, bool ask_ahead);
  double measure_multiply_add(Format format, int rounds);

  // One caller at a time may use the workspace.
  class Turn {
   public:
    explicit Turn(Device& device) : lock_(device.mutex_) {}

   private:
    std::lock_guard<std::mutex> lock_;
    DefaultFloatMode mode_;
  };

  const KernelSet& set;
  Workspace work;

 private:
  std::mutex mutex_;
  std::shared_ptr<Mapping> arena_;
  size_t arena_used_ = 0;
};

}  // namespace echoic
