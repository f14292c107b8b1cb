// Holds each *line* of a returned result, which is a row or a column, to its own size.
//
// Inside a model a faint line is a dead channel, and matters only as far as it changes what follows. But what
// a user does with a function's result is unknown: its faint column may be a quantity in other units.
#pragma once

#include <vector>

#include "runtime/calls/kernel.h"

namespace ane {

// `CheckSchedule::Call::signals` that grow when any line of a result fades, or turns zero. `peak` is the
// result's. For an ordinary result this reads a few rows, and the start of every other.
std::vector<double> SignalsOfLines(const Array& result, double peak);

// The largest relative L2 error of a line of a float32 result. `moved` holds references for inputs that were
// moved by a little more than their rounding, and as much as a line changes there is noise, not error. A
// program that `has_corners` may jump without that, so only its faint lines count.
double WorstLine(const Array& result, const Array& reference, Arrays moved, bool has_corners);

}  // namespace ane
