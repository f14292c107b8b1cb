// Keeps a kernel's values inside float16's range.
//
// The device stores every tensor as `real / 2^exponent`. The exponents follow from a few variables, which are
// chosen here from the magnitudes of the call's own operands, and corrected from the peaks that the program
// reports. Nothing is remembered between calls, so equal operands give equal bits.
#pragma once

#include <span>
#include <vector>

#include "runtime/plan.h"

namespace ane {

struct Magnitude {
  double peak = 0, rms = 0;
};

// The exponent at which to stage a weight: 0 unless its values are unusually large or small.
int WeightExponent(Magnitude magnitude);

// The state of one forward call, and then of its backward call. Copyable; the plan must outlive it.
class Ranges {
 public:
  // The largest stored magnitude of a value in one evaluation: infinity if any element was not finite.
  struct Peak {
    int value;
    double stored;
  };
  enum class Verdict {
    kAccept,
    kRetry,       // Exponents have changed: stage the operands and scalars again, and evaluate again.
    kOutOfRange,  // No choice of exponents fits float16.
  };

  explicit Ranges(const Plan& plan);

  // Record the finite, real magnitude of each of a phase's weights and operands, and then call Choose.
  void ObserveWeight(int value, Magnitude magnitude);
  void ObserveOperand(int value, Magnitude magnitude);
  void Choose(const Phase& phase);
  // Takes the peaks of the phase's watched values and of its results, in any order.
  Verdict Review(const Phase& phase, std::span<const Peak> peaks);

  // Before Choose every variable is zero, which suits a float32 evaluation.
  int ExponentOf(int value) const;
  double ValueOf(const Scalar& scalar) const;

 private:
  int Evaluate(const Exponent& exponent) const;
  void Estimate(int value);
  bool RescalingFailed(const RangeValue& value, double peak) const;
  void ChooseVariables(const Phase& phase);

  const Plan* plan_;
  std::vector<int> variables_;
  std::vector<Magnitude> magnitudes_;
  std::vector<double> measured_peaks_;  // Real; negative where there is no measurement.
  int attempts_ = 0;
};

}  // namespace ane
