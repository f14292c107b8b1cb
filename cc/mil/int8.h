// How weights are rounded to int8: symmetrically, with a float16 scale for each output channel.
#pragma once

#include <cstdint>
#include <span>

#include "base/half.h"

namespace ane::mil {

// Rounds one channel, whose values lie within float16's range, and returns its scale.
Half QuantizeChannel(std::span<const float> values, std::span<int8_t> rounded);

// Replaces a channel of any magnitude by the values that it has once it is staged, rounded and scaled back.
// One that is not finite stays as it is, since no device is given it.
void SnapChannelToInt8(std::span<float> values);

}  // namespace ane::mil
