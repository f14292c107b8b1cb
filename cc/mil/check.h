// Holds a program to a chip's rules (chips/chips.h).
#pragma once

#include "chips/chips.h"
#include "mil/ir.h"

namespace ane::mil {

// Throws an Error if the program fails Verify, or else one that lists the rules that it breaks, by line.
void Check(const Program& program, const Chip& chip);

}  // namespace ane::mil
