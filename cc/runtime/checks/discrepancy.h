// How far a result is from its reference: as a whole, by rows and by columns.
#pragma once

#include "runtime/array.h"

namespace ane {

inline constexpr double kPlainlyWrong = 0.3;  // A relative error that leaves little of a result.

// The checks see an array as a matrix. A row is a run of the last axis, or of the last few if that is short.
int64_t RowLength(const Array& array);

// Relative L2 errors. Rows and columns whose reference is zero count only in the first and in `one_row`.
struct Discrepancy {
  double whole = 0;
  double smaller_rows = 0;  // Without the largest sixteenth of the rows, which might hide the others.
  double one_row = 0;       // The worst row, against its own size or the rows' rms, whichever is larger.
  // Each against its own size, however small that is:
  double worst_row = 0;
  double many_rows = 0, many_columns = 0;  // A tenth of them are this far off.
  double some_columns = 0;                 // One in 32 is, not counting dead channels.
};

// `result * factor` against `reference`. The result is float16 or float32, and the reference float32.
Discrepancy Compare(const Array& result, float factor, const Array& reference);

}  // namespace ane
