// Prints a digest of each kernel set's results on generated models. It needs no Python, so it can
// be built for another architecture and run under an emulator. All digests must be equal.
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "runtime/device.h"

namespace echoic::wide {
void install(KernelSet&);
}

int main(int count, char** arguments) {
  using namespace echoic;
  std::vector<KernelSet> sets = supported_sets();
  if (count > 1 && std::strcmp(arguments[1], "--wide") == 0)
    wide::install(sets.emplace_back(KernelSet{"wide"}));
  for (const KernelSet& set : sets) {
    uint64_t digest = 0xcbf29ce484222325;  // FNV-1a, over words.
    for (const int size : {1, 8}) {
      for (const float value : probe(set, size)) {
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        digest = (digest ^ bits) * 0x100000001b3;
      }
    }
    std::printf("%s %016" PRIx64 "\n", set.name, digest);
  }
}
