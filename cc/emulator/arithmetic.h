#pragma once

namespace ane {

// How closely the emulator follows the silicon. docs/hardware.md has the rules.
enum class Arithmetic {
  kFast,   // Products are summed by the BLAS, in float32, and `exp` is rounded correctly.
  kExact,  // Products are summed in fixed point (fixed_point.h), and `exp` comes from the engine's table.
  kExactWithZeroOverflow,  // Likewise, but a sum that overflows is zero, as is reported of one M3 Ultra.
};

}  // namespace ane
