#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <stdexcept>

#include "runtime/pool.h"

namespace echoic {

template <class T>
constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}
template <class T>
constexpr T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Aligned memory that only grows. Growing discards the contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) {
      data_.reset();
      bytes_ = 0;
      data_.reset(::operator new(count * sizeof(T), kAlignment));
      bytes_ = count * sizeof(T);
    }
    return data<T>();
  }
  template <class T>
  T* data() const {
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{128};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<void, Free> data_;
  size_t bytes_ = 0;
};

// The threads and the temporary memory that ops run on.
class Workspace {
 public:
  explicit Workspace(int threads) : pool(threads) {}

  // Calls body(task, memory), where `memory` is `floats` floats that no other thread uses.
  template <class Body>
  void run(int tasks, size_t floats, const Body& body) {
    const size_t stride = round_up<size_t>(floats, 32);
    float* memory = per_thread_.reserve<float>(stride * pool.size());
    pool.run(tasks, [&](int task, int thread) { body(task, memory + thread * stride); });
  }

  // Records an op's list of tasks and the bytes that they read, if that is asked for.
  void note(int tasks, size_t bytes) {
    if (is_noting) notes.emplace_back(tasks, bytes);
  }

  bool is_noting = false;
  std::vector<std::pair<int, size_t>> notes;
  ThreadPool pool;
  Scratch shared;
  Scratch routed;  // An expert's or an adapter's rows, which outlast the linear ops on them.

 private:
  Scratch per_thread_;
};

}  // namespace echoic
