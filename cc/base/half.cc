#include "base/half.h"

#include <bit>
#include <type_traits>

#include "base/simd.h"

namespace ane {
namespace {

#define ANE_KERNELS "base/half_kernels.inc"
#include "base/each_isa.inc"

template <bool kStore, class From, class To>
Measurement MeasureBlocks(const From* from, To* to, size_t count, float scale) {
  constexpr size_t kBlock = 4096;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto measure_block = ANE_BEST(MeasureBlock<kStore, From, To>);
  Measurement total;
  for (size_t begin = 0; begin < count; begin += kBlock) {
    const size_t size = std::min(kBlock, count - begin);
    Measurement block = measure_block(from + begin, kStore ? to + begin : nullptr, size, scale);
    if (block.non_finite) {
      block = {kInfinity, kInfinity, true};
    } else if constexpr (std::is_same_v<From, float>) {
      // The squares of such values leave float32's range.
      if (block.peak > 0x1p50f || (block.peak > 0 && block.peak < 0x1p-50f)) {
        block.sum_squares = 0;
        for (size_t i = begin; i < begin + size; ++i) block.sum_squares += double{from[i]} * from[i];
      }
    }
    total.Merge(block);
  }
  return total;
}

}  // namespace

float ToFloat(Half value) { return baseline::LoadFirst(&value, 1)[0]; }

Half ToHalf(float value) {
  Half result;
  baseline::StoreFirst(baseline::Splat(value), &result, 1);
  return result;
}

void FloatToHalf(const float* from, Half* to, size_t count, float scale) {
  ANE_BEST(Convert<float, Half>)(from, to, count, scale);
}

void HalfToFloat(const Half* from, float* to, size_t count, float scale) {
  ANE_BEST(Convert<Half, float>)(from, to, count, scale);
}

Measurement FloatToHalfMeasured(const float* from, Half* to, size_t count, float scale) {
  return MeasureBlocks<true>(from, to, count, scale);
}

Measurement HalfToFloatMeasured(const Half* from, float* to, size_t count, float scale) {
  return MeasureBlocks<true>(from, to, count, scale);
}

Measurement Measure(const float* values, size_t count) {
  return MeasureBlocks<false, float, Half>(values, nullptr, count, 1);
}

Measurement Measure(const Half* values, size_t count) {
  return MeasureBlocks<false, Half, float>(values, nullptr, count, 1);
}

}  // namespace ane
