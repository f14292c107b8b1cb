// Judges a call's results on the device against float32, and tells harm from noise.
#pragma once

#include "runtime/calls/float32.h"
#include "runtime/checks/discrepancy.h"
#include "runtime/checks/misses.h"

namespace ane {

// In the second difference `f(x + d) + f(x - d) - 2 f(x)` all that is smooth cancels, and each value within
// `d` of a corner leaves its jump. It leaves the same jump in the first difference `f(x + d) - f(x - d)`. If
// that is much larger, the second difference is only curvature.
inline bool AreJumps(double second_difference, double first_difference) {
  return second_difference > first_difference / 2;
}

// How closely a check looks at rows and columns.
struct Strictness {
  bool is_wide;      // Many rows or columns of the operands are tiny, so tighter tolerances apply.
  bool is_returned;  // The user gets these results, so each row and column is checked. See lines.h.
};

// Computes the call into `references`, and compares the results that `done` has just written with them.
Finding Judge(Runtime& runtime, const Plan& plan, const PhaseCall& call, const Evaluation& done,
              const ResultBuffers& references, Strictness strictness);

}  // namespace ane
