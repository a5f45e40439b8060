#include "runtime/platform.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace echoic {

Mapping::Mapping(size_t bytes) : size_(bytes), mapped_(bytes + kHugePage) {
  int flags = MAP_PRIVATE | MAP_ANON;
#ifdef MAP_NORESERVE
  flags |= MAP_NORESERVE;
#endif
  if (mapped_ < bytes) throw std::bad_alloc();
  void* base = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  base_ = static_cast<char*>(base);
  data_ = base_ + (-reinterpret_cast<uintptr_t>(base) & (kHugePage - 1));
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);  // A hint: small pages only cost speed.
#endif
}

Mapping::~Mapping() { munmap(base_, mapped_); }

#if defined(__x86_64__)

DefaultFloatMode::DefaultFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x1f80); }
DefaultFloatMode::~DefaultFloatMode() { _mm_setcsr(static_cast<unsigned>(saved_)); }
void spin_pause() { _mm_pause(); }

CpuFeatures cpu_features() {
  CpuFeatures has;
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  unsigned a, b, c, d;
  has.avx_vnni = has.avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = has.avx512_vnni && __builtin_cpu_supports("avx512bf16");
  has.fast_bf16 = has.avx512_bf16 && __builtin_cpu_is("amd");
  return has;
}

#elif defined(__aarch64__)

DefaultFloatMode::DefaultFloatMode() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(0UL));
}
DefaultFloatMode::~DefaultFloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
void spin_pause() { asm volatile("isb"); }

CpuFeatures cpu_features() {
  CpuFeatures has;
#if defined(__linux__)
  has.neon_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  has.neon_dotprod = true;
#endif
  return has;
}

#else

DefaultFloatMode::DefaultFloatMode() : saved_(std::fegetround()) { std::fesetround(FE_TONEAREST); }
DefaultFloatMode::~DefaultFloatMode() { std::fesetround(static_cast<int>(saved_)); }
void spin_pause() {}
CpuFeatures cpu_features() { return {}; }

#endif

}  // namespace echoic
