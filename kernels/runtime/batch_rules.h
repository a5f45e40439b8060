#pragma once

#include "runtime/types.h"

namespace echoic {

constexpr int kMaxSlot = 1 << 30;

struct KindRules {
  std::shared_ptr<Pages> pages;
  int layers = 0;
  bool written = false;  // Otherwise its pages are another program's, and slots mean nothing.
};

// What a batch must respect, for a program's kernels to stay within their memory.
struct BatchRules {
  int vocabulary = INT32_MAX;
  int positions = kMaxSlot;
  int embedding_width = 0;
  int feature_width = 0;  // If not zero, every token has features.
  int token_multiple = 1;
  int watched_kind = -1;  // That of cross-attention.
  std::vector<KindRules> kinds;
  std::shared_ptr<Pages> state_pool;
  size_t state_floats = 0;

  void check(const Batch& batch) const;
};

}  // namespace echoic
