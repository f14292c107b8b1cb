// Conversion between float32 and float16. The array functions are vectorized and run on the calling thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/half_type.h"

namespace ane {

float ToFloat(Half value);
// Rounds to nearest, ties to even, as every host conversion does.
Half ToHalf(float value);

// The size of some values. `peak` and `sum_squares` are infinite when `non_finite` is set.
struct Measurement {
  float peak = 0;  // The largest absolute value.
  double sum_squares = 0;
  bool non_finite = false;

  void Merge(const Measurement& other) {
    peak = std::max(peak, other.peak);
    sum_squares += other.sum_squares;
    non_finite |= other.non_finite;
  }
};

// to[i] = from[i] * scale, with the product taken in float32.
void FloatToHalf(const float* from, Half* to, size_t count, float scale = 1);
void HalfToFloat(const Half* from, float* to, size_t count, float scale = 1);

// The same, and in the same pass measures `from` as it is BEFORE scaling.
Measurement FloatToHalfMeasured(const float* from, Half* to, size_t count, float scale = 1);
Measurement HalfToFloatMeasured(const Half* from, float* to, size_t count, float scale = 1);

Measurement Measure(const float* values, size_t count);
Measurement Measure(const Half* values, size_t count);

}  // namespace ane
