#include "runtime/ranges.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace ane {
namespace {

// Where the highest estimated peak under one variable may lie, in binades, and the steps in which it is moved there.
struct Comfort {
  int low, high, step;
  int retry_below;  // A measured peak below this has lost too many small elements to underflow.
};

// Forward values move only when they must. Ordinary calls then use the same exponents whatever their data, so that
// one row's bits do not depend on the other rows.
constexpr Comfort kForward = {0, 12, 4, -6};
// Cotangents have long tails, and some chips flush subnormals inside a product.
constexpr Comfort kCotangent = {11, 12, 1, 3};

constexpr int kMaxAttempts = 12;
constexpr int kMaxRefinements = 3;  // Attempts after which an underflow is no reason to try again.
constexpr int kOverflowGuess = 18;  // The binade in which an overflowed value is supposed to lie.
constexpr double kHalfMax = 65504;

int FloorDivide(double a, int b) { return static_cast<int>(std::floor(a / b)); }

int FactorOf(const Exponent& exponent, int variable) {
  for (const auto& term : exponent.terms) {
    if (term.variable == variable) return term.factor;
  }
  return 0;
}

// Treats the operands as independent, with a few large elements each.
Magnitude Apply(const RangeValue& value, const std::vector<Magnitude>& known) {
  using Rule = RangeValue::Rule;
  if (value.operands.empty()) return {value.peak, value.rms};
  const Magnitude a = known[value.operands.front()], b = known[value.operands.back()];
  const double crossed = std::max(a.peak * b.rms, a.rms * b.peak);
  switch (value.rule) {
    case Rule::kScaled:
      return {a.peak * value.peak, a.rms * value.rms};
    case Rule::kSum: {
      Magnitude sum;
      for (int operand : value.operands) {
        sum = {std::hypot(sum.peak, known[operand].peak), std::hypot(sum.rms, known[operand].rms)};
      }
      return sum;
    }
    case Rule::kProduct:
      return {std::sqrt(crossed * a.peak * b.peak), a.rms * b.rms};
    case Rule::kContraction:
      return {std::max(value.rms * std::min(a.peak * b.rms, a.rms * b.peak), std::sqrt(crossed * a.peak * b.peak)),
              value.rms * a.rms * b.rms};
    case Rule::kPower:
      if (a.rms == 0) return {};
      return {value.peak > 0 ? std::pow(a.peak, value.peak) : 4 * std::pow(a.rms, value.peak),
              std::pow(a.rms, value.peak)};
    default:
      return {value.peak, value.rms};
  }
}

}  // namespace

int WeightExponent(Magnitude magnitude) {
  if (magnitude.peak == 0 || (magnitude.rms >= 0x1p-9 && magnitude.peak <= 0x1p6)) return 0;
  return std::max(std::ilogb(magnitude.rms) + 4, std::ilogb(magnitude.peak) - 10);
}

Ranges::Ranges(const Plan& plan)
    : plan_(&plan),
      variables_(plan.variables.size()),
      magnitudes_(plan.values.size()),
      measured_peaks_(plan.values.size(), -1) {}

void Ranges::ObserveWeight(int value, Magnitude magnitude) {
  ObserveOperand(value, magnitude);
  for (const auto& term : plan_->values[value].exponent.terms) {
    variables_[term.variable] = WeightExponent(magnitude);
  }
}

void Ranges::ObserveOperand(int value, Magnitude magnitude) { magnitudes_[value] = magnitude; }

int Ranges::Evaluate(const Exponent& exponent) const {
  int sum = exponent.constant;
  for (const auto& term : exponent.terms) sum += term.factor * variables_[term.variable];
  return sum;
}

int Ranges::ExponentOf(int value) const { return Evaluate(plan_->values[value].exponent); }

double Ranges::ValueOf(const Scalar& scalar) const {
  return std::ldexp(scalar.coefficient, Evaluate(scalar.exponent));
}

void Ranges::Estimate() {
  for (size_t i = 0; i < magnitudes_.size(); ++i) {
    if (plan_->values[i].rule == RangeValue::Rule::kObserved) continue;
    Magnitude& magnitude = magnitudes_[i] = Apply(plan_->values[i], magnitudes_);
    if (const double peak = measured_peaks_[i]; peak >= 0) {
      // A peak far above its estimate is usually a few outliers, which raise the rms less.
      const double ratio = magnitude.peak > 0 ? peak / magnitude.peak : 0;
      magnitude = {peak, ratio > 0 ? magnitude.rms * std::min(ratio, std::sqrt(ratio)) : peak / 4};
    }
  }
}

void Ranges::ChooseVariables(const Phase& phase) {
  Estimate();
  for (int variable : phase.variables) {
    const RangeVariable& choice = plan_->variables[variable];
    const Comfort comfort = choice.is_cotangent ? kCotangent : kForward;
    variables_[variable] = Evaluate(choice.preferred);
    // The fewest steps down that bring every value below `high`, and the fewest up that bring one above `low`.
    int least = std::numeric_limits<int>::min(), most = least;
    for (size_t i = 0; i < magnitudes_.size(); ++i) {
      const RangeValue& value = plan_->values[i];
      if (value.variable != variable || !std::isnormal(magnitudes_[i].peak)) continue;
      const double binade = std::log2(magnitudes_[i].peak) - Evaluate(value.exponent);
      const int step = comfort.step * std::max(1, FactorOf(value.exponent, variable));
      least = std::max(least, -FloorDivide(comfort.high - binade, step));
      most = std::max(most, FloorDivide(binade - comfort.low, step));
    }
    if (least != std::numeric_limits<int>::min()) {
      variables_[variable] += comfort.step * std::max(least, std::min(most, 0));
    }
  }
}

void Ranges::Choose(const Phase& phase) {
  attempts_ = 0;
  ChooseVariables(phase);
}

Ranges::Verdict Ranges::Review(const Phase& phase, std::span<const Peak> peaks) {
  std::map<int, double> stored;  // In the order of evaluation.
  for (const Peak& peak : peaks) stored[peak.value] = std::max(stored[peak.value], peak.stored);

  // Whatever was computed from an overflowed value says nothing.
  std::vector<bool> spoilt(magnitudes_.size());
  std::map<int, int> underflowed;  // Value to exponent.
  bool overflowed = false;
  Ranges next = *this;
  for (int i = 0; i < static_cast<int>(spoilt.size()); ++i) {
    const RangeValue& value = plan_->values[i];
    spoilt[i] = std::ranges::any_of(value.operands, [&](int operand) { return spoilt[operand]; });
    const auto found = stored.find(i);
    if (spoilt[i] || found == stored.end()) continue;
    const int exponent = ExponentOf(i);
    if (std::isinf(found->second)) {
      overflowed = spoilt[i] = true;
      next.measured_peaks_[i] = std::ldexp(1, exponent + kOverflowGuess + attempts_);
    } else if (found->second > 0) {
      next.measured_peaks_[i] = std::ldexp(found->second, exponent);
      const bool is_cotangent = value.variable >= 0 && plan_->variables[value.variable].is_cotangent;
      if (std::ilogb(found->second) < (is_cotangent ? kCotangent : kForward).retry_below) underflowed[i] = exponent;
    }
  }
  ++next.attempts_;
  next.ChooseVariables(phase);

  const bool gains = attempts_ < kMaxRefinements && std::ranges::any_of(underflowed, [&](const auto& entry) {
                       return next.ExponentOf(entry.first) <= entry.second - 4;
                     });
  const bool lost_multiplier = std::ranges::any_of(
      phase.scalars, [&](const Scalar& scalar) { return std::abs(ValueOf(scalar)) > kHalfMax; });
  if (!overflowed && !gains) {
    measured_peaks_ = next.measured_peaks_;
    return lost_multiplier ? Verdict::kOutOfRange : Verdict::kAccept;
  }
  if (next.variables_ == variables_ || next.attempts_ == kMaxAttempts) return Verdict::kOutOfRange;
  *this = next;
  return Verdict::kRetry;
}

}  // namespace ane
