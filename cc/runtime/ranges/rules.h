// How the size of a kernel's value follows from its operands' sizes. The compiler (passes/scale) gives each
// value one of these rules, and magnitudes.cc evaluates them in each call.
//
// A size has three parts. The `peak` (largest magnitude) and the `rms` are estimates, which guide the choice
// of exponents. The `bound` is a guarantee, which proves that nothing has overflowed.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "runtime/record.h"

namespace ane::rule {

// An input, which the host measures as it stages it.
struct Observed {
  ANE_NO_FIELDS
};

// A size that does not depend on the operands, as a constant's or a softmax's.
struct Fixed {
  double peak, rms;
  std::optional<double> bound;
  ANE_FIELDS(peak, rms, bound)
};

// exp, sigmoid or softplus. It is expected to peak near one, but may turn out far smaller, and never zero.
struct Exponential {
  double rms;
  std::optional<double> bound;
  ANE_FIELDS(rms, bound)
};

// A function such as tanh: as large as its first operand while that is small, and otherwise of this size.
struct NearIdentity {
  double peak, rms;
  std::optional<double> bound;
  ANE_FIELDS(peak, rms, bound)
};

// No element exceeds the operand's largest times `factor`. The rms is expected to shrink by `density` too.
struct Scaled {
  double factor, density;
  ANE_FIELDS(factor, density)
};

// Sums of `length` elements of the operand, whose peak and rms are expected to grow by the two gains.
struct Total {
  int64_t length;
  double peak_gain, rms_gain;
  ANE_FIELDS(length, peak_gain, rms_gain)
};

// The elementwise sum or difference of the operands.
struct Sum {
  ANE_NO_FIELDS
};

// Each element is one of an operand's.
struct Choice {
  ANE_NO_FIELDS
};

// The elementwise product of two operands.
struct Product {
  ANE_NO_FIELDS
};

// What is known of the elements of one operand that a contraction sums over.
struct Summed {
  std::optional<int64_t> stride;  // How far apart they lie, if the operand is a staged input.
  bool sum_is_bounded;  // Whether the operand's bound holds for their sum too, as for probabilities.
  ANE_FIELDS(stride, sum_is_bounded)
};

// Sums of `length` products of two operands, as in a matmul.
struct Contraction {
  int64_t length;
  double correlation;  // How many times higher the peak is expected to be than for independent operands.
  Summed left, right;
  ANE_FIELDS(length, correlation, left, right)
};

struct Power {
  double power;
  ANE_FIELDS(power)
};

// The operand, stored at another exponent.
struct Rescaled {
  bool may_overflow;  // Whether its only reader is a function that takes infinity to the right limit.
  ANE_FIELDS(may_overflow)
};

using Rule = std::variant<Observed, Fixed, Exponential, NearIdentity, Scaled, Total, Sum, Choice, Product,
                          Contraction, Power, Rescaled>;

}  // namespace ane::rule
