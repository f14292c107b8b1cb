// Lowers MIL to the emulator's steps.
#pragma once

#include <string_view>

#include "chips/chips.h"
#include "emulator/steps.h"
#include "mil/ir.h"

namespace ane::emulator {

// Verifies and plans a program. With a chip, the rows of inputs and outputs are padded as float16
// rows are in a surface, and slices saturate; without one they are dense and exact. Throws a mil::Error.
Schedule MakeSchedule(const mil::Program& program, std::string_view weights, const Chip* chip);

}  // namespace ane::emulator
