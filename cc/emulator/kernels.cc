#include "emulator/kernels.h"

#include <array>
#include <bit>
#include <type_traits>
#include <utility>

#include "base/simd.h"

namespace ane::emulator {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLogOfZero = -45440;  // Measured on M1 (ane-guide).
constexpr float kHalfLog2E = 1.4423828125f;

// The engine's functions interpolate between 33 evenly spaced float16 knots. Their spans are those that
// 751K/Apple-Neural-Engine-Microarchitecture-Study-M6 read from Apple's compiled programs.
class Table {
 public:
  Table(double (*function)(double), float lowest, float highest) : lowest_(lowest), highest_(highest) {
    for (int i = 0; i <= kSegments; ++i)
      knots_[i] = ToFloat(ToHalf(function(lowest + (double{highest} - lowest) * i / kSegments)));
  }

  float operator()(float x) const {
    // Padding lanes may hold anything, and this order of clamping takes a NaN to `lowest_`.
    const float place =
        (std::min(highest_, std::max(lowest_, x)) - lowest_) / (highest_ - lowest_) * kSegments;
    const int i = std::min(static_cast<int>(place), kSegments - 1);
    return knots_[i] + (knots_[i + 1] - knots_[i]) * (place - i);
  }

 private:
  static constexpr int kSegments = 32;
  float lowest_, highest_;
  float knots_[kSegments + 1];
};

float TabulatedExp2(float x) {
  static const Table octave([](double t) { return std::exp2(t); }, 0, 1);
  const float clamped = std::min(17.0f, std::max(-26.0f, x));  // Beyond these, float16 has only inf and zero.
  const int whole = static_cast<int>(clamped) - (clamped < static_cast<int>(clamped));
  return octave(clamped - whole) * std::bit_cast<float>((whole + 127) << 23);
}

float TabulatedSigmoid(float x) {
  static const Table table([](double t) { return 1 / (1 + std::exp(-t)); }, -8, 8);
  // It is 0 and 1 only beyond these (ane-guide, on M1). We join them to the table by straight lines.
  constexpr float kZeroAt = -9.938f, kOneAt = 8.320f;
  const float inside = table(x);
  if (x < -8) return inside * std::max(0.0f, (x - kZeroAt) / (-8 - kZeroAt));
  if (x > 8) return inside + (1 - inside) * std::min(1.0f, (x - 8) / (kOneAt - 8));
  return inside;
}

float TabulatedTanh(float x) {
  static const Table table([](double t) { return std::tanh(t); }, 0, 4);
  return std::copysign(table(std::abs(x)), x);
}

float TabulatedSilu(float x) {
  // The gap between ReLU and SiLU, which is even. Apple's knots, every 0.5, are fitted values that we
  // lack. Ours give its worst error, 0.015, and its SiLU of zero, -0.001259.
  static const Table gap([](double t) { return t == 0 ? 0.001259 : t / (1 + std::exp(t)); }, 0, 16);
  return std::max(x, 0.0f) - gap(std::abs(x));
}

#define ANE_KERNELS "emulator/kernels.inc"
#include "base/each_isa.inc"

}  // namespace

template <class T>
const Kernels<T>& Kernels<T>::Get() {
  return ANE_BEST(kKernels<T>);
}

template struct Kernels<Half>;
template struct Kernels<float>;

}  // namespace ane::emulator
