#include "emulator/kernels.h"

#include <array>
#include <type_traits>
#include <utility>

#include "base/simd.h"

namespace ane::emulator {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLogOfZero = -45440;  // Measured on M1 (ane-guide).

// The engine's activations interpolate between 33 knots and are clamped outside them (ane-guide, on M1). Only
// the sigmoid's span is published, and no knot. Ours are evenly spaced, over spans that give about the
// reported errors.
class Table {
 public:
  Table(double (*function)(double), float lowest, float highest) : lowest_(lowest), highest_(highest) {
    for (int i = 0; i <= kSegments; ++i)
      knots_[i] = function(lowest + (double{highest} - lowest) * i / kSegments);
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

float TabulatedSigmoid(float x) {
  static const Table table([](double t) { return 1 / (1 + std::exp(-t)); }, -9.938f, 8.320f);
  return table(x);
}

float TabulatedTanh(float x) {
  static const Table table([](double t) { return std::tanh(t); }, 0, 4);
  return std::copysign(table(std::abs(x)), x);
}

float TabulatedSilu(float x) {
  // The gap between ReLU and SiLU, which is even. The engine's SiLU of zero is -0.001259.
  static const Table gap([](double t) { return t == 0 ? 0.001259 : t / (1 + std::exp(t)); }, 0, 9.938f);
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
