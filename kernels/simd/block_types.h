// The types of quantized files. Each says how to read a run of 32 inputs of a block:
//   levels(run, line)    four unsigned bytes for each column: those of inputs 4 * line onwards
//   scale(run, group)    of each `kGroup` inputs
//   offset(run, group)   the same, if it has `kOffsets`
// A weight is level * scale + offset, or without offsets, (level - kCenter) * scale.

constexpr int kRun = 32, kRunLines = kRun / 4;

// One run of a block, for a vector of columns. Fields are found by their place in the file's block.
struct Run {
  const char* block;
  int column;
  int index;  // Within the block.

  template <class V>
  INLINE V field(int at) const {
    return load<V>(block + at * kUnit + column * int(sizeof(V) / kWidth));
  }
  INLINE WordVec word(int at) const { return field<WordVec>(at); }
  INLINE Vec half(int at) const { return from_half(field<HalfVec>(at)); }
  INLINE WordVec nibbles(int at, int high) const { return word(at) >> 4 * high & 0x0f0f0f0f; }
  // Byte `number` of the words that start at `at`, in the low bits, under others.
  INLINE WordVec byte(int at, int number) const {
    return word(at + (number & ~3)) >> number % 4 * 8;
  }
  // Of 16 bytes whose low nibbles are the run's first half.
  INLINE WordVec halves(int at, int line) const { return nibbles(at + line % 4 * 4, line / 4); }
};

INLINE Vec as_float(WordVec x) { return __builtin_convertvector((IntVec)x, Vec); }

// `kLarge` levels are too far from the center for a group's products to be summed in shorts.
template <Format kOwn, int kGroupInputs, int kCenterLevel, bool kHasOffsets, bool kIsLarge = false>
struct BlockType {
  static constexpr Format kFormat = kOwn;
  static constexpr int kInputs = layout_of(kOwn).inputs, kBytes = layout_of(kOwn).bytes;
  static constexpr int kGroup = kGroupInputs, kCenter = kCenterLevel;
  static constexpr bool kOffsets = kHasOffsets, kLarge = kIsLarge;
  static INLINE Vec scale(Run run, int) { return run.half(0); }
  static INLINE Vec offset(Run run, int) { return run.half(2); }
};

struct Q4_0 : BlockType<Format::kQ4_0, 32, 8, false> {
  static INLINE WordVec levels(Run run, int line) { return run.halves(2, line); }
};

struct Q4_1 : BlockType<Format::kQ4_1, 32, 0, true> {
  static INLINE WordVec levels(Run run, int line) { return run.halves(4, line); }
};

// Bit `bit` of each byte, moved to bit `to`.
INLINE WordVec move_bit(WordVec bytes, int bit, int to) {
  return (bytes >> bit & 0x01010101) << to;
}

struct Q5_0 : BlockType<Format::kQ5_0, 32, 16, false> {
  static INLINE WordVec levels(Run run, int line) {
    return run.halves(6, line) | move_bit(run.word(2), line, 4);
  }
};

struct Q5_1 : BlockType<Format::kQ5_1, 32, 16, true> {
  static INLINE WordVec levels(Run run, int line) {
    return run.halves(8, line) | move_bit(run.word(4), line, 4);
  }
};

struct Q8_0 : BlockType<Format::kQ8_0, 32, 128, false, true> {
  static INLINE WordVec levels(Run run, int line) { return run.word(2 + 4 * line); }
};

INLINE WordVec two_bits(Run run, int at, int line) {
  return run.word(at + run.index / 4 * 32 + 4 * line) >> run.index % 4 * 2 & 0x03030303;
}

struct Q2_K : BlockType<Format::kQ2_K, 16, 0, true> {
  static INLINE WordVec levels(Run run, int line) { return two_bits(run, 16, line); }
  static INLINE Vec scale(Run run, int group) {
    return run.half(80) * as_float(run.byte(0, 2 * run.index + group) & 15);
  }
  static INLINE Vec offset(Run run, int group) {
    return -(run.half(82) * as_float(run.byte(0, 2 * run.index + group) >> 4 & 15));
  }
};

struct Q3_K : BlockType<Format::kQ3_K, 16, 4, false> {
  static INLINE WordVec levels(Run run, int line) {
    return two_bits(run, 32, line) | move_bit(run.word(4 * line), run.index, 2);
  }
  static INLINE Vec scale(Run run, int group) {
    const int number = 2 * run.index + group;
    const WordVec low = run.byte(96, number % 8) >> number / 8 * 4 & 15;
    const WordVec high = run.byte(104, number % 4) >> number / 4 * 2 & 3;
    return run.half(108) * as_float((low | high << 4) - 32);
  }
};

// Q4_K and Q5_K have eight scales and eight offsets of 6 bits, in 12 bytes.
template <Format kOwn, int kCenterLevel>
struct SixBitScales : BlockType<kOwn, 32, kCenterLevel, true> {
  static INLINE Vec six_bits(Run run, int second) {
    const WordVec first = run.byte(4 + 4 * second, run.index % 4);
    if (run.index < 4) return as_float(first & 63);
    return as_float((run.byte(12, run.index % 4) >> 4 * second & 15) | (first >> 2 & 48));
  }
  static INLINE Vec scale(Run run, int) { return run.half(0) * six_bits(run, 0); }
  static INLINE Vec offset(Run run, int) { return -(run.half(2) * six_bits(run, 1)); }
  static INLINE WordVec low_bits(Run run, int at, int line) {
    return run.nibbles(at + run.index / 2 * 32 + 4 * line, run.index % 2);
  }
};

struct Q4_K : SixBitScales<Format::kQ4_K, 0> {
  static INLINE WordVec levels(Run run, int line) { return low_bits(run, 16, line); }
};

struct Q5_K : SixBitScales<Format::kQ5_K, 16> {
  static INLINE WordVec levels(Run run, int line) {
    return low_bits(run, 48, line) | move_bit(run.word(16 + 4 * line), run.index, 4);
  }
};

struct Q6_K : BlockType<Format::kQ6_K, 16, 32, false> {
  static INLINE WordVec levels(Run run, int line) {
    const int at = run.index / 4 * 64 + run.index % 2 * 32 + 4 * line;
    return run.nibbles(at, run.index % 4 / 2) | two_bits(run, 128, line) << 4;
  }
  static INLINE Vec scale(Run run, int group) {
    const WordVec high = run.byte(192, 2 * run.index + group) << 24;
    return run.half(208) * as_float((WordVec)((IntVec)high >> 24));
  }
};

// 128 plus the values of the IQ4 types, and 12 plus twice those of a 4-bit float.
constexpr uint8_t kNonlinearLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                          129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFloatLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct IQ4_NL : BlockType<Format::kIQ4_NL, 32, 128, false, true> {
  static INLINE WordVec levels(Run run, int line) {
    return look_up_bytes(kNonlinearLevels, run.halves(2, line));
  }
};

struct IQ4_XS : BlockType<Format::kIQ4_XS, 32, 128, false, true> {
  static INLINE WordVec levels(Run run, int line) {
    return look_up_bytes(kNonlinearLevels, run.halves(8 + 16 * run.index, line));
  }
  static INLINE Vec scale(Run run, int) {
    const WordVec high = __builtin_convertvector(run.field<HalfVec>(2), WordVec);
    const WordVec both = (run.word(4) >> 4 * run.index & 15) | (high >> 2 * run.index & 3) << 4;
    return run.half(0) * as_float(both - 32);
  }
};

struct MXFP4 : BlockType<Format::kMXFP4, 32, 12, false> {
  static INLINE WordVec levels(Run run, int line) {
    return look_up_bytes(kFloatLevels, run.halves(1, line));
  }
  // 2 to the power of the byte less 128.
  static INLINE Vec scale(Run run, int) {
    const IntVec power = load_signed_bytes(run.block + run.column) & 255;
    return (Vec)(power < 2 ? (power + 1) << 21 : (power - 1) << 23);
  }
};

// GGUF's block, and then the tensor's factor as a float.
struct NVFP4 : BlockType<Format::kNVFP4, 16, 12, false> {
  static INLINE WordVec levels(Run run, int line) {
    const int at = 4 + 16 * run.index + line / 4 * 8 + line % 2 * 4;
    return look_up_bytes(kFloatLevels, run.nibbles(at, line / 2 % 2));
  }
  static INLINE Vec scale(Run run, int group) {
    // Half of an E4M3 number. For a subnormal one, the second term is the smaller, and is right.
    const WordVec bits = run.byte(0, 2 * run.index + group) & 127;
    const Vec normal = (Vec)((bits << 20) + (119 << 23));
    return (bits == 127 ? Vec{} : min(normal, normal * 2 - 0x1p-7f)) * run.field<Vec>(36);
  }
};

// The integers of AWQ, GPTQ and the like: a float scale, a zero point in fp16, and the levels.
template <Format kOwn, int kBits>
struct Affine : BlockType<kOwn, 32, kBits == 8 ? 128 : 0, true, kBits == 8> {
  static INLINE WordVec levels(Run run, int line) {
    const int at = 6 + 4 * kBits * run.index;
    return kBits == 8 ? run.word(at + 4 * line) : run.halves(at, line);
  }
  static INLINE Vec scale(Run run, int) { return run.field<Vec>(0); }
  static INLINE Vec offset(Run run, int) { return -(run.field<Vec>(0) * run.half(4)); }
};

// Any type's run, with a byte for each level and a float for each scale and offset.
template <int kGroupInputs, bool kHasOffsets, bool kIsLarge>
struct Unpacked {
  static constexpr int kGroup = kGroupInputs;
  static constexpr bool kOffsets = kHasOffsets, kLarge = kIsLarge;
  static constexpr int kOffsetsAt = kRun + 4 * kRun / kGroup;
  static constexpr int kInputs = kRun, kBytes = kOffsetsAt + kOffsets * 4 * kRun / kGroup;
  static constexpr int kCenter = 0;  // Its offsets are those of the other type's center.
  static INLINE WordVec levels(Run run, int line) { return run.word(4 * line); }
  static INLINE Vec scale(Run run, int group) { return run.field<Vec>(kRun + 4 * group); }
  static INLINE Vec offset(Run run, int group) { return run.field<Vec>(kOffsetsAt + 4 * group); }
};
