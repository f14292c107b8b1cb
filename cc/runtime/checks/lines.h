// Checks each *line*, which is a row or a column, of a result that the user's function returns.
//
// A line's error is relative to its own norm. Inside a model a *faint* line, one far smaller than the rest,
// is a dead channel. In a function's result it may be a quantity in other units, and must keep its digits.
#pragma once

#include <vector>

#include "runtime/calls/kernel.h"

namespace ane {

// `CheckSchedule::Call::signals` that grow when any line of a result shrinks, or turns zero. `peak` is the
// result's. For an ordinary result this reads a few rows, and the start of each other row.
std::vector<double> SignalsOfLines(const Array& result, double peak);

// The largest relative L2 error of a line of a float32 result. `moved` holds references for inputs that were
// moved by a little more than their rounding, and as much as a line changes there is noise, not error. A
// program that `has_corners` may jump without that, so only its faint lines count.
double WorstLine(const Array& result, const Array& reference, Arrays moved, bool has_corners);

}  // namespace ane
