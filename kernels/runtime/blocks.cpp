#include "runtime/blocks.h"

#include <algorithm>
#include <cstring>

namespace echoic {
namespace {

uint32_t transpose_bits(uint32_t bits) {
  // The product puts copies of a nibble 7 bits apart, so that bit j of copy j begins byte j.
  uint32_t result = 0;
  for (int i = 0; i < 8; ++i) result |= ((bits >> 4 * i & 15) * 0x204081 & 0x01010101) << i;
  return result;
}

// Neighbouring rows of a file, which become neighbouring columns.
struct Strip {
  const char* from;
  size_t row_bytes;
  char* to;
  int column, rows;

  template <class Value, class Apply>
  void spread(int count, const Apply& apply) {
    for (int index = 0; index < count; ++index) {
      const auto copy = [&, from = from, to = to + column * sizeof(Value)](int row) {
        Value value;
        std::memcpy(&value, from + row * row_bytes, sizeof value);
        value = apply(value);
        std::memcpy(to + row * sizeof value, &value, sizeof value);
      };
      if (rows == kLanes) {
        _Pragma("GCC unroll 16") for (int row = 0; row < kLanes; ++row) copy(row);
      } else {
        for (int row = 0; row < rows; ++row) copy(row);
      }
      from += sizeof(Value), to += sizeof(Value) * kUnit;
    }
  }

  void spread(const Field& field) {
    const auto same = [](auto value) { return value; };
    if (field.size == 1) return spread<uint8_t>(field.count, same);
    if (field.size == 2) return spread<uint16_t>(field.count, same);
    if (field.change == Change::kNone) return spread<uint32_t>(field.count, same);
    if (field.change == Change::kFlipSigns)
      return spread<uint32_t>(field.count, [](uint32_t word) { return word ^ 0x80808080; });
    spread<uint32_t>(field.count, [](uint32_t word) { return transpose_bits(word); });
  }
};

}  // namespace

void pack_blocks(Workspace& work, const WeightRows& rows, Matrix& matrix) {
  const Layout layout = layout_of(matrix.format);
  const size_t row_bytes = column_bytes(matrix.format, matrix.inputs);
  const int skipped = rows.first % kLanes;
  work.pool.run(ceil_div(skipped + rows.count, kLanes), [&](int task, int) {
    const int end = std::min(rows.count, (task + 1) * kLanes - skipped);
    for (int row = std::max(0, task * kLanes - skipped), count; row < end; row += count) {
      const int column = matrix.column(rows.first + row);
      for (count = 1; row + count < end && (column + count) % kLanes; ++count) {
        if (matrix.column(rows.first + row + count) != column + count) break;
      }
      Strip strip{rows.data + row * row_bytes, row_bytes, matrix.unit(column / kUnit),
                  column % kUnit, count};
      for (int input = 0; input < matrix.inputs; input += layout.inputs) {
        for (const Field& field : layout.fields) strip.spread(field);
      }
    }
  });
}

}  // namespace echoic
