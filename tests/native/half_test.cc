// The vectorized conversions against the definition of binary16. On arm64 they are NEON's.
#include "base/half.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "check.h"

namespace ane::test {
namespace {

constexpr int kPatterns = 1 << 16;
constexpr Half kSign = 0x8000, kInfinity = 0x7c00;

// Reads the exponent of infinity as any other, which gives the value that rounding compares with: 65536.
float Unbounded(Half bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size =
      exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : std::ldexp(1.0f * fraction, -24);
  return bits & kSign ? -size : size;
}

bool IsNan(Half bits) { return (bits & ~kSign) > kInfinity; }
bool IsFinite(Half bits) { return (bits & ~kSign) < kInfinity; }

TEST(HalfWidensEveryValueAndBack) {
  std::vector<Half> halves(kPatterns), again(kPatterns);
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<float> floats(kPatterns);
  HalfToFloat(halves.data(), floats.data(), kPatterns);
  FloatToHalf(floats.data(), again.data(), kPatterns);
  for (Half bits : halves) {
    if (IsNan(bits)) {
      CHECK(std::isnan(floats[bits]) && std::isnan(ToFloat(bits)) && IsNan(again[bits]),
            std::to_string(bits));
      continue;
    }
    const float expected = IsFinite(bits) ? Unbounded(bits) : Unbounded(bits) * INFINITY;
    CHECK(std::bit_cast<uint32_t>(floats[bits]) == std::bit_cast<uint32_t>(expected), std::to_string(bits));
    CHECK(ToFloat(bits) == expected && again[bits] == bits && ToHalf(expected) == bits, std::to_string(bits));
  }
}

TEST(HalfRoundsEveryTieToEven) {
  std::vector<float> floats = {1e-30f, -1e-30f, 1e30f, -1e30f};
  std::vector<Half> expected = {0, kSign, kInfinity, kInfinity | kSign};
  for (int i = 0; i < kPatterns; ++i) {
    const Half inner = i, outer = i + 1;
    if (!IsFinite(inner)) continue;
    const float tie = (Unbounded(inner) + Unbounded(outer)) / 2;
    floats.insert(floats.end(), {std::nextafter(tie, 0.0f), tie, std::nextafter(tie, 2 * tie)});
    expected.insert(expected.end(), {inner, inner % 2 ? outer : inner, outer});
  }
  std::vector<Half> halves(floats.size());
  FloatToHalf(floats.data(), halves.data(), floats.size());
  for (size_t i = 0; i < floats.size(); ++i) CHECK(halves[i] == expected[i], std::to_string(floats[i]));
}

// Each buffer has exactly its length, so that the address sanitizer sees any step past the end.
TEST(HalfScalesAndMeasuresEveryLength) {
  for (size_t count = 1; count < 70; ++count) {
    std::vector<float> floats(count), again(count);
    std::vector<Half> halves(count);
    std::iota(floats.begin(), floats.end(), -static_cast<float>(count));
    const Measurement wide = FloatToHalfMeasured(floats.data(), halves.data(), count, 0.25f);
    const Measurement narrow = HalfToFloatMeasured(halves.data(), again.data(), count, 4);
    const double squares = count * (count + 1) * (2 * count + 1) / 6;
    CHECK(again == floats, std::to_string(count));
    CHECK(wide.peak == count && wide.sum_squares == squares && !wide.non_finite, std::to_string(count));
    CHECK(narrow.peak * 4 == count && narrow.sum_squares * 16 == squares, std::to_string(count));
    floats[count / 2] = NAN;
    halves[count - 1] = kInfinity | kSign;
    CHECK(Measure(floats.data(), count).non_finite && Measure(halves.data(), count).non_finite,
          std::to_string(count));
  }
}

}  // namespace
}  // namespace ane::test
