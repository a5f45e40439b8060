#include "runtime/device.h"

#define DECLARE_SET(name)      \
  namespace echoic::name {     \
  extern const KernelSet kSet; \
  }

DECLARE_SET(portable)
DECLARE_SET(avx2)
DECLARE_SET(avx512)

namespace echoic {

std::vector<const KernelSet*> supported_sets() {
  std::vector<const KernelSet*> sets;
  [[maybe_unused]] const CpuFeatures has = cpu_features();
#if defined(__x86_64__)
  if (has.avx512) sets.push_back(&avx512::kSet);
  if (has.avx2) sets.push_back(&avx2::kSet);
#endif
  sets.push_back(&portable::kSet);
  return sets;
}

const KernelSet& find_set(const std::string& name) {
  for (const KernelSet* set : supported_sets()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

}  // namespace echoic
