// What a convolution multiplies its filters with.
#pragma once

#include "emulator/step_builder.h"
#include "mil/convolution.h"

namespace ane::emulator {

// An [N, in, H, W] image as [N, in, tap's row, tap's column, position's row, position's column].
View Patches(StepBuilder& steps, const mil::Convolution& conv, const View& image);

}  // namespace ane::emulator
