// What float16 is. half.h converts it, by means of the vector code that needs these.
#pragma once

#include <cstdint>

namespace ane {

using Half = uint16_t;  // The bits of an IEEE binary16 value.

inline constexpr float kHalfMax = 65504.0f;
inline constexpr float kHalfMinNormal = 0x1p-14f;

// What float16 operands mean.
enum class Reading {
  kIeee,
  kEngine,   // NaN is +inf.
  kFlushed,  // Likewise, and subnormals are zero.
};

}  // namespace ane
