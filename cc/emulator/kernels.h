// The emulator's arithmetic. Tensors are stored as T and computed on in float32. With T = Half the arithmetic
// is the engine's: a NaN reads as +inf, every result is rounded to float16 with ties away from zero, and a
// result that would be NaN is zero. With T = float it is IEEE float32.
#pragma once

#include <cstddef>

#include "base/half.h"

namespace ane::emulator {

// Elementwise functions of x, y and z, and of a parameter p. Booleans are 0 and 1.
enum class Function {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMaximum,
  kMinimum,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kSelect,  // x ? y : z
  kAbs,
  kExp,
  kTabulatedExp,  // As the silicon computes it, with errors of up to 10 ulp.
  kSqrt,
  kSigmoid,
  kSilu,
  kTanh,
  kInverse,   // Of x + p.
  kLog,       // Of x + p.
  kRsqrt,     // Of x + p.
  kScale,     // x * p
  kQuantize,  // x / p, as an int8 value.
  kSaturate,  // Infinite where |x| > p.
  kCount,
};

enum class Reduction { kSum, kMean, kMax, kMin };

// `apply` works on whole vectors, so its arrays are padded to a multiple of this many floats.
inline constexpr size_t kPadding = 16;

template <class T>
struct Kernels {
  // The fastest that this CPU can run.
  static const Kernels& Get();

  void (*load)(const T* from, float* to, size_t count);
  void (*store)(const float* from, T* to, size_t count);
  // As `store`, but magnitudes below `floor` become zero, and those from `ceiling` on become infinite.
  void (*store_sums)(const float* from, T* to, size_t count, float floor, float ceiling);
  void (*apply)(Function function, const float* x, const float* y, const float* z, float p, float* to,
                size_t count);
  // These two leave the rounding to `store`.
  float (*reduce)(Reduction reduction, const float* values, size_t count);
  void (*softmax)(float* row, size_t count);
};

}  // namespace ane::emulator
