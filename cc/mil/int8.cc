#include "mil/int8.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace ane::mil {
namespace {

constexpr float kInt8Max = 127;

float LargestMagnitude(std::span<const float> values) {
  float peak = 0;
  for (float x : values) peak = std::max(peak, std::abs(x));
  return peak;
}

}  // namespace

Half QuantizeChannel(std::span<const float> values, std::span<int8_t> rounded) {
  const float peak = LargestMagnitude(values);
  Half scale = std::max<Half>(ToHalf(peak / kInt8Max), 1);
  if (ToFloat(scale) * (kInt8Max + 0.5f) < peak) ++scale;  // A subnormal scale is coarse.
  const float inverse = 1 / ToFloat(scale);
  std::ranges::transform(values, rounded.begin(), [&](float x) {
    return static_cast<int8_t>(std::clamp(x * inverse + std::copysign(0.5f, x), -kInt8Max, kInt8Max));
  });
  return scale;
}

void SnapChannelToInt8(std::span<float> values) {
  if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); })) return;
  const float peak = LargestMagnitude(values);
  if (peak == 0) return;
  // Staging, too, divides by a power of two, which changes no digit of the scale.
  const double unit = std::ldexp(1.0, std::ilogb(peak)), inverse = 1 / unit;
  for (float& x : values) x = static_cast<float>(x * inverse);
  std::vector<int8_t> rounded(values.size());
  const double step = ToFloat(QuantizeChannel(values, rounded)) * unit;
  std::ranges::transform(rounded, values.begin(), [&](int8_t x) { return static_cast<float>(x * step); });
}

}  // namespace ane::mil
