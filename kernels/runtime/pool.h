#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace echoic {

// Runs the tasks of one op at a time. Each thread starts on its own run of neighbouring tasks, then
// takes from the others. An op ends when its tasks are done, so a thread that the system has put
// aside delays no one unless it holds a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  int size() const { return static_cast<int>(queues_.size()); }

  // Calls body(task, thread) for every task below `tasks`. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      launch(tasks, &body, [](const void* context, int task, int thread) {
        (*static_cast<const Body*>(context))(task, thread);
      });
    }
  }

  // Memory that a coming op will read, divided among the threads as its tasks will be. Threads
  // fetch the start of their part while they wait.
  void expect(const char* data, size_t bytes) {
    expected_bytes_.store(bytes, std::memory_order_relaxed);
    expected_.store(data, std::memory_order_relaxed);
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Fetched {
    const char* data = nullptr;
    size_t bytes = 0;
  };
  struct alignas(128) Queue {
    std::atomic<uint64_t> range{0};  // The next task in the low half, the end in the high half.
  };

  void launch(int tasks, const void* context, Call call);
  void drain(int thread);
  void work(int thread);
  void await_launch(int thread, uint64_t seen);
  bool fetch_expected(int thread);
  void stop();

  std::vector<Queue> queues_;
  std::vector<Fetched> fetched_;
  alignas(128) std::atomic<uint64_t> launches_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<const char*> expected_{nullptr};
  std::atomic<size_t> expected_bytes_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace echoic
