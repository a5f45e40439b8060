// Ops that only move or bound a row's numbers, and so need no kernel set.
#include <algorithm>

#include "runtime/program.h"

namespace echoic {

int Program::columns(int in, int start, int width) {
  const Tensor x = use(in);
  require(start >= 0 && width > 0 && width <= x.width - start, "the columns are out of range");
  return record(width, x.tokens_per_row, [this, in, start](Rows out) {
    device_->work.pool.run(
        out.count, [&](int row, int) { std::copy_n(slice(in)[row] + start, out.width, out[row]); });
  });
}

int Program::pick(int in, std::vector<int> places) {
  const Tensor x = use(in);
  require(!places.empty() && places.size() <= kMaxWidth, "the columns are out of range");
  for (const int place : places)
    require(place >= 0 && place < x.width, "the columns are out of range");
  return record(places.size(), x.tokens_per_row, [this, in, places](Rows out) {
    device_->work.pool.run(out.count, [&](int row, int) {
      const float* from = slice(in)[row];
      std::transform(places.begin(), places.end(), out[row], [&](int at) { return from[at]; });
    });
  });
}

int Program::concatenate(std::vector<int> parts) {
  require(!parts.empty(), "the parts do not match");
  const int tokens_per_row = use(parts[0]).tokens_per_row;
  int width = 0;
  for (const int part : parts) {
    width += use(part).width;
    require(tensors_[part].tokens_per_row == tokens_per_row && width <= kMaxWidth,
            "the parts do not match");
  }
  return record(width, tokens_per_row, [this, parts](Rows out) {
    const auto join = [&](int row, int) {
      float* to = out[row];
      for (const int part : parts) to = std::copy_n(slice(part)[row], tensors_[part].width, to);
    };
    device_->work.pool.run(out.count, join);
  });
}

int Program::constant(int in, std::vector<float> values) {
  require(!values.empty() && values.size() <= kMaxWidth, "the constant is out of range");
  return record(values.size(), use(in).tokens_per_row, [values](Rows out) {
    for (int row = 0; row < out.count; ++row) std::copy(values.begin(), values.end(), out[row]);
  });
}

int Program::clamp(int in, float least, float most) {
  const Tensor x = use(in);
  return record(x.width, x.tokens_per_row, [this, in, least, most](Rows out) {
    device_->work.pool.run(out.count, [&](int row, int) {
      const float* from = slice(in)[row];
      std::transform(from, from + out.width, out[row],
                     [=](float value) { return std::min(std::max(value, least), most); });
    });
  });
}

int Program::media_columns(int start, int width) {
  require(start >= 0 && width > 0 && width <= kMaxWidth - start, "the columns are out of range");
  rules_.embedding_width = std::max(rules_.embedding_width, start + width);
  return record(width, 1, [this, start](Rows out) {
    std::fill_n(out.data, out.count * out.stride(), 0.f);
    overlay(start, out);
  });
}

void Program::overlay(int start, Rows out) const {
  for (size_t index = 0; index < batch_.feature_rows.size(); ++index) {
    const int row = batch_.feature_rows[index] - first_row_;
    if (row >= 0 && row < out.count)
      std::copy_n(batch_.features[index] + start, out.width, out[row]);
  }
}

int Program::join_rows(int in, int count) {
  const Tensor x = use(in);
  require(x.tokens_per_row == 1 && count > 0 && count <= kMaxWidth / x.width &&
              (rules_.token_multiple == 1 || rules_.token_multiple == count),
          "the count of joined rows is out of range");
  rules_.token_multiple = count;
  return record(x.width * count, count, [this, in, count](Rows out) {
    const Rows from = rows_[in];
    for (int row = 0; row < out.count * count; ++row) {
      std::copy_n(from[first_row_ * count + row], from.width,
                  out[row / count] + row % count * from.width);
    }
  });
}

int Program::output_rows(int in) {
  const Tensor x = use(in);
  require(x.tokens_per_row == 1, "the output rows were already taken");
  return record(x.width, kOutputRows, [this, in](Rows out) {
    for (int row = 0; row < out.count; ++row) {
      std::copy_n(rows_[in][batch_.output_rows[first_row_ + row]], out.stride(), out[row]);
    }
  });
}

int Program::spread_rows(int in) {
  const int own = tensors_.size();
  return record(use(in).width, 1, [this, in, own](Rows out) {
    for (int row = 0; row < rows_[in].count && first_row_ == 0; ++row)
      std::copy_n(rows_[in][row], out.stride(), rows_[own][batch_.output_rows[row]]);
  });
}

}  // namespace echoic
