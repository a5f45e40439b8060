#include "runtime/device.h"

#define DECLARE_SET(name)   \
  namespace echoic::name {  \
  void install(KernelSet&); \
  }

DECLARE_SET(portable)
DECLARE_SET(avx2)
DECLARE_SET(avx_vnni)
DECLARE_SET(avx512)
DECLARE_SET(avx512_vnni)
DECLARE_SET(avx512_bf16)
DECLARE_SET(neon)

namespace echoic {
namespace {

std::vector<KernelSet> make_sets() {
  std::vector<KernelSet> sets;
  // Each set starts as the one before it, and goes ahead of it.
  const auto add = [&](const char* name, void (*install)(KernelSet&)) {
    KernelSet set = sets.empty() ? KernelSet{} : sets.front();
    set.name = name;
    install(set);
    sets.insert(sets.begin(), set);
  };
  add("portable", portable::install);
  [[maybe_unused]] const CpuFeatures has = cpu_features();
#if defined(__x86_64__)
  if (has.avx2) add("avx2", avx2::install);
#if defined(ECHOIC_AVX_VNNI)
  if (has.avx_vnni) add("avx-vnni", avx_vnni::install);
#endif
  if (has.avx512) add(has.avx512_vnni ? "avx512-no-vnni" : "avx512", avx512::install);
  if (has.avx512_vnni) add("avx512", avx512_vnni::install);
  if (has.avx512_bf16) add("avx512-bf16", avx512_bf16::install);
  if (has.avx512_bf16 && !has.fast_bf16) std::swap(sets[0], sets[1]);
#elif defined(__aarch64__)
  if (has.neon_dotprod) add("neon", neon::install);
#endif
  return sets;
}

}  // namespace

const std::vector<KernelSet>& supported_sets() {
  static const std::vector<KernelSet> sets = make_sets();
  return sets;
}

const KernelSet& find_set(const std::string& name) {
  for (const KernelSet& set : supported_sets()) {
    if (name == set.name) return set;
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

}  // namespace echoic
