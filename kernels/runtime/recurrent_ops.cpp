// Recording the ops that keep a state, and finding a state's floats in its pages.
#include <algorithm>
#include <cstring>

#include "runtime/program.h"

namespace echoic {
namespace {

// Calls body(bytes in a page, their place among those wanted, their count).
template <class Body>
void for_each_page(const Pages& pool, const std::vector<int>& pages, size_t first, size_t count,
                   const Body& body) {
  for (size_t done = 0, size; done < count * sizeof(float); done += size) {
    const size_t at = first * sizeof(float) + done, within = at % pool.page_bytes;
    size = std::min(pool.page_bytes - within, count * sizeof(float) - done);
    body(pool.page(pages[at / pool.page_bytes]) + within, done, size);
  }
}

}  // namespace

void read_state(const Pages& pool, const std::vector<int>& pages, size_t first, float* to,
                size_t count) {
  for_each_page(pool, pages, first, count, [&](const char* from, size_t at, size_t size) {
    std::memcpy(reinterpret_cast<char*>(to) + at, from, size);
  });
}

void write_state(const Pages& pool, const std::vector<int>& pages, size_t first, const float* from,
                 size_t count) {
  for_each_page(pool, pages, first, count, [&](char* to, size_t at, size_t size) {
    std::memcpy(to, reinterpret_cast<const char*>(from) + at, size);
  });
}

void Program::use_state(std::shared_ptr<Pages> pool, size_t offset, size_t floats) {
  require(pool && (!rules_.state_pool || rules_.state_pool == pool),
          "the states' pools do not match");
  require(offset < size_t{1} << 40, "a state's offset is out of range");
  rules_.state_pool = pool;
  rules_.state_floats = std::max(rules_.state_floats, offset + floats);
}

int Program::convolution(int in, ConvolutionOptions options, std::shared_ptr<Pages> pool) {
  const Tensor x = use(in);
  const size_t width = x.width, stride = round_up(x.width, kUnit), taps = options.taps;
  require(x.tokens_per_row == 1 && options.taps > 0 && options.taps <= kMaxTaps &&
              options.weights.size() == width * taps &&
              (options.bias.empty() || options.bias.size() == width),
          "a convolution does not match its input");
  std::vector<float> by_tap(taps * stride);
  for (size_t at = 0; at < width * taps; ++at)
    by_tap[at % taps * stride + at / taps] = options.weights[at];
  options.weights = std::move(by_tap);
  options.bias.resize(stride);
  use_state(pool, options.offset, (taps - 1) * stride);
  const int own = tensors_.size();
  return record(x.width, 1, [=](Rows) {
    if (first_row_ == 0)
      device_->set.convolve(device_->work, rows_[in], options, batch_, *pool, rows_[own]);
  });
}

int Program::recurrence(int in, int gates, RecurrenceOptions options, std::shared_ptr<Pages> pool) {
  const Tensor x = use(in);
  const size_t heads = options.heads;
  for (const int size : {options.heads, options.groups, options.key_size, options.value_size})
    require(size > 0 && size <= 4096, "a recurrence's sizes are out of range");
  const int width = options.heads * options.value_size;
  require(x.tokens_per_row == 1 && x.width == width + 2 * options.groups * options.key_size &&
              heads % options.groups == 0 && gates != kNone && options.rates.size() == heads &&
              options.step_bias.size() == heads &&
              (options.skip.empty() || options.skip.size() == heads),
          "a recurrence does not match its input");
  use_residual(gates, options.heads * (1 + options.delta), 1);
  use_state(pool, options.offset,
            heads * options.key_size * round_up(options.value_size, kStateColumns));
  const int own = tensors_.size();
  return record(width, 1, [=](Rows) {
    if (first_row_ == 0)
      device_->set.recur(device_->work, rows_[in], rows_[gates], options, batch_, *pool,
                         rows_[own]);
  });
}

}  // namespace echoic
