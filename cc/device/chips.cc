#include "device/chips.h"

#include <limits>
#include <stdexcept>
#include <string>

namespace ane {
namespace {

constexpr float kUnlimited = std::numeric_limits<float>::infinity();

// All of this is other people's measurement. A hazard seen on one chip is assumed of the others until someone
// has measured its absence:
// - C3: 16384 on M1 to M3 (several reports). ANEForge's 65536 from M4 is one project's claim, so it is not
// used.
// - C11: about 128 loaded programs (ane-guide), and about 119 compiles (maderix/ANE, Orion); the lower is
// used.
// - C12: seen on M1 and M2, absent on M5, only predicted absent on M3 and M4 (ane-guide).
// - C13: seen on M1, unknown elsewhere (ane-guide).
// - C14: reported on M1 (maderix/ANE); a contraction of 12 passes on M3 (0xCopy/ANE).
// - Subnormals: flushed on M1, kept on M5, unknown between (ane-guide).
constexpr Chip kChips[] = {
    {"m1", 16384, 65536, 32, 119, 4094, 32768, true},
    {"m2", 16384, 65536, 32, 119, 4094, 32768, true},
    {"m3", 16384, 65536, 1, 119, 4094, 32768, true},
    {"m4", 16384, 65536, 1, 119, 4094, 32768, true},
    {"m5", 16384, 65536, 1, 119, kUnlimited, 32768, false},
    {"portable", 16384, 65536, 32, 119, 4094, 32768, true},
};

}  // namespace

std::span<const Chip> Chips() { return kChips; }

const Chip& ChipNamed(std::string_view name) {
  std::string names;
  for (const Chip& chip : kChips) {
    if (chip.name == name) return chip;
    names += (names.empty() ? "" : ", ") + std::string(chip.name);
  }
  throw std::invalid_argument("unknown chip '" + std::string(name) + "'; choose one of " + names);
}

const Chip& ChipOfBrand(std::string_view brand) {
  constexpr std::string_view kPrefix = "Apple M";
  if (brand.starts_with(kPrefix)) {
    brand.remove_prefix(kPrefix.size());
    const std::string name = "m" + std::string(brand.substr(0, brand.find(' ')));
    for (const Chip& chip : kChips) {
      if (chip.name == name) return chip;
    }
  }
  return ChipNamed("portable");
}

}  // namespace ane
