#include "runtime/pool.h"

#include <algorithm>
#include <chrono>

#include "runtime/platform.h"

namespace echoic {

// After this many spins a waiting thread offers its core, which the awaited thread may need.
constexpr int kSpins = 256;
// Long enough to bridge the Python between two steps; an idle engine sleeps.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

// From so many others a thread takes tasks. Looking at all would grow with the square of the
// threads.
constexpr int kNeighbours = 7;

ThreadPool::ThreadPool(int threads) : queues_(threads), fetched_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++launches_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::launch(int tasks, const void* context, Call call) {
  context_ = context;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t threads = queues_.size();
  for (uint64_t thread = 0; thread < threads; ++thread) {
    const uint64_t begin = (tasks * thread + threads - 1) / threads;
    const uint64_t end = (tasks * (thread + 1) + threads - 1) / threads;
    queues_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++launches_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) {
    if (fetch_expected(0)) continue;
    spins < kSpins ? (++spins, spin_pause()) : std::this_thread::yield();
  }
}

void ThreadPool::drain(int thread) {
  int done = 0;
  // Only the caller looks at every queue, which is enough for every task to be done.
  const int reach = thread == 0 ? size() : std::min(size(), kNeighbours + 1);
  for (int offset = 0; offset < reach; ++offset) {
    std::atomic<uint64_t>& queue = queues_[(thread + offset) % size()].range;
    uint64_t range = queue.load(std::memory_order_relaxed);
    while (static_cast<uint32_t>(range) < range >> 32) {
      // Others take from the far end, so that the owner's prefetching stays useful.
      const uint64_t rest = offset == 0 ? range + 1 : range - (uint64_t{1} << 32);
      if (!queue.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      // A claimed task keeps its op alive, so `call_` and `context_` are that op's.
      call_(context_, static_cast<int>(offset == 0 ? range : rest >> 32), thread);
      ++done;
      range = rest;
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

// Returns false if there is nothing more to fetch.
bool ThreadPool::fetch_expected(int thread) {
  constexpr size_t kAtOnce = 1024, kMost = size_t{512} << 10;
  const char* data = expected_.load(std::memory_order_relaxed);
  const size_t part = expected_bytes_.load(std::memory_order_relaxed) / queues_.size();
  Fetched& fetched = fetched_[thread];
  if (fetched.data != data) fetched = {data, 0};
  if (!data || fetched.bytes >= std::min(part, kMost)) return false;
  for (size_t byte = 0; byte < kAtOnce; byte += 64) {
    __builtin_prefetch(data + part * thread + fetched.bytes + byte, 0, 2);
  }
  fetched.bytes += kAtOnce;
  return true;
}

void ThreadPool::await_launch(int thread, uint64_t seen) {
  while (launches_ == seen && fetch_expected(thread)) {
  }
  for (int spins = 0; spins < kSpins; ++spins) {
    if (launches_ != seen) return;
    spin_pause();
  }
  const auto deadline = std::chrono::steady_clock::now() + kStayAwake;
  while (std::chrono::steady_clock::now() < deadline) {
    if (launches_ != seen) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return launches_ != seen; });
  --sleepers_;
}

void ThreadPool::work(int thread) {
  DefaultFloatMode mode;
  for (uint64_t seen = 0;;) {
    await_launch(thread, seen);
    seen = launches_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace echoic
