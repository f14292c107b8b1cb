// Matrix products as the engine's Q15.16 accumulator computes them, by the rules that
// 751K/Apple-Neural-Engine-Microarchitecture-Study-M6 measured on M4 and M6:
//
// - An operand's exponent is floor(log2 |v|), or -14 for a subnormal. Infinities and NaNs are read as if
//   their exponent were an ordinary one, so infinity is 65536.
// - A product whose operands' exponents sum to -17 or less is dropped. The others are rounded to multiples of
//   2^-16, ties away from zero, and added exactly, in ascending order.
// - Once a partial sum reaches a magnitude of 32768, the result is the infinity of that sign.
//
// A bias is the accumulator's first value, which is the same as a first product of the bias and one.
#pragma once

#include <functional>
#include <span>

#include "base/blas.h"

namespace ane::emulator {

// As Blas::Gemm, for float16 operands. The sums are cut to float32 toward zero, so that rounding them to
// float16 with ties away from zero gives what rounding once would.
void FixedPointGemm(std::span<const Product> batch, const std::function<void(const ProductTile&)>& consume);

}  // namespace ane::emulator
