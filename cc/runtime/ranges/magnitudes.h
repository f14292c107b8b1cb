// Estimates and bounds the sizes of a kernel's values, starting from what the host measured of its inputs.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "runtime/plan.h"

namespace ane {

inline constexpr double kNoBound = std::numeric_limits<double>::infinity();

// What the host measures of a buffer as it stages it. Its rows are those of its slots.
struct Magnitude {
  double peak = 0, rms = 0;
  double row_norm = kNoBound;     // The largest Euclidean norm of a row.
  double column_norm = kNoBound;  // Bounds the norm of any vector that takes one element from each row.
  int64_t row_length = 0;         // Of the longest rows.
  double skew = 1;                // Of a vector: how many times a few large elements raise its rms.
};

// The size of any value, in real units. Its peak and rms are estimates unless they were measured.
struct Size : Magnitude {
  double bound = 0;           // No element exceeds it, nor any partial sum on the way to one.
  double expected_bound = 0;  // What `bound` will be once the program's overflow checks have reported.
};

// Applies the value's rule to its operands' sizes, which `known` holds by the index of the value.
Size Derive(const RangeValue& value, const std::vector<Size>& known);

}  // namespace ane
