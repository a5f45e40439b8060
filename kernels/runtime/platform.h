// Everything that depends on the operating system or the processor.
#pragma once

#include <cstddef>

namespace echoic {

constexpr size_t kHugePage = size_t{2} << 20;

// Zeroed address space that costs memory only once it is written.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  char* base_;
  char* data_;
  size_t size_;
  size_t mapped_;
};

// Rounds to nearest and keeps subnormals, whatever another library left in the control register.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();

 private:
  unsigned long saved_;
};

struct CpuFeatures {
  bool avx2 = false, avx_vnni = false;  // with FMA and F16C
  bool avx512 = false;                  // F, BW, DQ and VL
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool fast_bf16 = false;  // Its bf16 dot product beats two FMAs.
  bool neon_dotprod = false;
};
CpuFeatures cpu_features();

void spin_pause();

}  // namespace echoic
