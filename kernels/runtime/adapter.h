// LoRA adapters, packed for the kernels in simd/low_rank.h.
#pragma once

#include <unordered_map>

#include "runtime/types.h"

namespace echoic {

// It does not change once a batch has named it.
class Adapter {
 public:
  // `a` has a row of inputs for each rank, and `b` a row of ranks for each of the matrix's rows.
  void add(std::shared_ptr<Matrix> matrix, Format format, Features a, Features b,
           std::vector<float> scales);
  const LowRank* find(const Matrix& matrix) const;

 private:
  char* allocate(size_t bytes);

  std::unordered_map<const Matrix*, LowRank> changes_;
  std::vector<std::shared_ptr<Matrix>> matrices_;  // So that no other takes their addresses.
  std::vector<std::shared_ptr<Mapping>> arenas_;
  size_t arena_used_ = 0;
};

}  // namespace echoic
