// How weights and pages are stored.
#pragma once

#include <cstddef>

namespace echoic {

// Floats; the two that echoic quantizes to; and blocks, which keep the values of a quantized file.
// clang-format off
enum class Format {
  kF32, kF16, kBF16, kInt8, kInt4,
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS,
  kMXFP4, kNVFP4, kAffine4x32, kAffine4x128, kAffine8x32, kAffine8x128, kFP8,
};
// clang-format on
constexpr int kFormats = int(Format::kFP8) + 1;

constexpr bool is_float(Format format) { return format <= Format::kBF16; }
constexpr bool is_block(Format format) { return format > Format::kInt4; }
constexpr int element_bytes(Format format) { return format == Format::kF32 ? 4 : 2; }

// What packing does to a word, so that the kernels need not.
enum class Change {
  kNone,
  kFlipSigns,      // Signed bytes become 128 plus their value.
  kTransposeBits,  // Bit 4 * i + j becomes bit i of byte j.
};

// `count` neighbours of `size` bytes each.
struct Field {
  int size, count;
  Change change = Change::kNone;
};

// So many weights of one column take so many bytes. A block's fields are in the order of its file.
struct Layout {
  const char* name;
  int inputs, bytes;
  Field fields[3] = {};
};

// Saved models hold these layouts, so none of them may change.
constexpr Layout kLayouts[kFormats] = {
    {"float32", 1, 4},
    {"float16", 1, 2},
    {"bfloat16", 1, 2},
    {"int8", 64, 64},
    {"int4", 64, 36},
    {"Q4_0", 32, 18, {{2, 1}, {4, 4}}},
    {"Q4_1", 32, 20, {{2, 2}, {4, 4}}},
    {"Q5_0", 32, 22, {{2, 1}, {4, 1, Change::kTransposeBits}, {4, 4}}},
    {"Q5_1", 32, 24, {{2, 2}, {4, 1, Change::kTransposeBits}, {4, 4}}},
    {"Q8_0", 32, 34, {{2, 1}, {4, 8, Change::kFlipSigns}}},
    {"Q2_K", 256, 84, {{4, 20}, {2, 2}}},
    {"Q3_K", 256, 110, {{4, 27}, {2, 1}}},
    {"Q4_K", 256, 144, {{2, 2}, {4, 35}}},
    {"Q5_K", 256, 176, {{2, 2}, {4, 43}}},
    {"Q6_K", 256, 210, {{4, 52}, {2, 1}}},
    {"IQ4_NL", 32, 18, {{2, 1}, {4, 4}}},
    {"IQ4_XS", 256, 136, {{2, 2}, {4, 33}}},
    {"MXFP4", 32, 17, {{1, 1}, {4, 4}}},
    {"NVFP4", 64, 40, {{4, 10}}},
    {"affine4x32", 32, 22, {{4, 1}, {2, 1}, {4, 4}}},
    {"affine4x128", 128, 70, {{4, 1}, {2, 1}, {4, 16}}},
    {"affine8x32", 32, 38, {{4, 1}, {2, 1}, {4, 8}}},
    {"affine8x128", 128, 134, {{4, 1}, {2, 1}, {4, 32}}},
    {"FP8", 64, 68, {{4, 1}, {2, 32}}},
};
constexpr Layout layout_of(Format format) { return kLayouts[int(format)]; }

// The bytes of so many weights of one column, up to the end of the last one's block.
constexpr size_t column_bytes(Format format, int inputs) {
  const Layout& layout = kLayouts[int(format)];
  return size_t(inputs + layout.inputs - 1) / layout.inputs * layout.bytes;
}

}  // namespace echoic
