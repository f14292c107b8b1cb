#include "runtime/ranges.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "base/half.h"

namespace ane {
namespace {

using Rule = RangeValue::Rule;

// The binades in which the peaks under one variable should lie, and the steps in which they are moved there.
struct Comfort {
  int low, high, step;
  int retry_below;  // A measured peak below this has lost too many small elements to underflow.
};

// Forward values move only when they must. Ordinary calls then use the same exponents whatever their data, so
// that one row's bits do not depend on the other rows.
constexpr Comfort kForward = {-4, 12, 4, -7};
// Cotangents have long tails, and some chips flush subnormals inside a product.
constexpr Comfort kCotangentProduct = {11, 12, 1, 1};
// Elsewhere subnormals are kept, and room for a wrong estimate is worth more.
constexpr Comfort kCotangent = {9, 10, 1, -4};

constexpr int kMaxAttempts = 12;
constexpr int kMaxRefinements = 3;  // Attempts after which an underflow is no reason to try again.
constexpr int kOverflowGuess =
    1 << 17;  // The supposed stored peak after a first overflow. It doubles each time.
constexpr int64_t kMaxExponent = 1 << 16;  // Beyond any magnitude, and safe to compute with in an int.
constexpr int kTopBinade = 15;
constexpr int kLeastUsefulBinade = -15;  // A peak here still has nine bits.

int FloorDivide(double a, int b) { return static_cast<int>(std::floor(a / b)); }

int FactorOf(const Exponent& exponent, int variable) {
  for (const auto& term : exponent.terms) {
    if (term.variable == variable) return term.factor;
  }
  return 0;
}

// A constant that underflows beside the values that it is added to does no harm.
bool IsConstant(const Plan& plan, const RangeValue& value) {
  if (value.rule == Rule::kRescaled) return IsConstant(plan, plan.values[value.operands.front()]);
  return value.rule == Rule::kFixed && value.operands.empty();
}

Comfort ComfortOf(const Plan& plan, int variable) {
  if (variable < 0 || !plan.variables[variable].is_cotangent) return kForward;
  const auto is_product = [&](const RangeValue& x) {
    return x.variable == variable && x.rule == Rule::kContraction;
  };
  return std::ranges::any_of(plan.values, is_product) ? kCotangentProduct : kCotangent;
}

// Treats the operands as independent, with a few large elements each.
Magnitude Apply(const RangeValue& value, const std::vector<Magnitude>& known) {
  if (value.operands.empty()) return {value.peak, value.rms};
  const Magnitude a = known[value.operands.front()], b = known[value.operands.back()];
  const double crossed = std::max(a.peak * b.rms, a.rms * b.peak);
  switch (value.rule) {
    case Rule::kRescaled:
    case Rule::kSaturated:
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
      return {std::max(value.peak * std::min(a.peak * b.rms, a.rms * b.peak),
                       std::sqrt(crossed * a.peak * b.peak)),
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
  // Small weights rise to an rms of 1/16. Large ones come down only to 64, or a mask could not be scaled
  // back.
  const int peak = std::ilogb(magnitude.peak);
  return std::max(peak - 10, std::min(std::ilogb(magnitude.rms) + 4, std::max(peak - 5, 0)));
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
  int64_t sum = exponent.constant;
  for (const auto& term : exponent.terms) sum += int64_t{term.factor} * variables_[term.variable];
  return static_cast<int>(std::clamp(sum, -kMaxExponent, kMaxExponent));
}

int Ranges::ExponentOf(int value) const { return Evaluate(plan_->values[value].exponent); }

double Ranges::ValueOf(const Scalar& scalar) const {
  return std::ldexp(scalar.coefficient, Evaluate(scalar.exponent));
}

void Ranges::Estimate(int value) {
  if (plan_->values[value].rule == Rule::kObserved) return;
  Magnitude& magnitude = magnitudes_[value] = Apply(plan_->values[value], magnitudes_);
  if (const double peak = measured_peaks_[value]; peak >= 0) {
    // A peak far above its estimate is usually a few outliers, which raise the rms less.
    const double ratio = magnitude.peak > 0 ? peak / magnitude.peak : 0;
    magnitude = {peak, ratio > 0 ? magnitude.rms * std::min(ratio, std::sqrt(ratio)) : peak / 4};
  }
}

void Ranges::ChooseVariables(const Phase& phase) {
  for (int i = 0; i < std::ssize(magnitudes_); ++i) Estimate(i);
  for (int variable : phase.variables) {
    const RangeVariable& choice = plan_->variables[variable];
    const Comfort comfort = ComfortOf(*plan_, variable);
    variables_[variable] = Evaluate(choice.preferred);
    // Staying below `high` comes first, then reaching `low`, and then moving as little as possible.
    int least = std::numeric_limits<int>::min(), most = 0;
    for (size_t i = 0; i < magnitudes_.size(); ++i) {
      const RangeValue& value = plan_->values[i];
      if (value.variable != variable || !std::isnormal(magnitudes_[i].peak)) continue;
      const double binade = std::log2(magnitudes_[i].peak) - Evaluate(value.exponent);
      const int step = comfort.step * std::max(1, FactorOf(value.exponent, variable));
      least = std::max(least, -FloorDivide(comfort.high - binade, step));
      if (IsConstant(*plan_, value)) continue;
      most = std::min(most, FloorDivide(binade - comfort.low, step));
      if (value.rule != Rule::kRescaled) continue;
      // A value that has kept its digits settles for the largest multiplier that float16 holds.
      const Exponent& source = plan_->values[value.operands.front()].exponent;
      const int lift = Evaluate(source) - Evaluate(value.exponent);
      const bool is_settled = source.terms.empty() || source.terms.back().variable < variable;
      if (is_settled && binade - lift >= kLeastUsefulBinade) {
        least = std::max(least, -FloorDivide(kTopBinade - lift, step));
      }
    }
    variables_[variable] += comfort.step * std::max(least, most);
  }
}

void Ranges::Choose(const Phase& phase) {
  attempts_ = 0;
  ChooseVariables(phase);
}

bool Ranges::RescalingFailed(const RangeValue& value, double peak) const {
  const int exponent = Evaluate(value.exponent);
  const bool multiplier_fits =
      ExponentOf(value.operands.front()) - exponent <= kTopBinade || IsConstant(*plan_, value);
  return peak > 0 &&
         (!multiplier_fits || (value.rule == Rule::kRescaled && std::ldexp(peak, -exponent) > kHalfMax));
}

Ranges::Verdict Ranges::Review(const Phase& phase, std::span<const Peak> peaks) {
  std::map<int, double> stored;
  for (const Peak& peak : peaks) stored[peak.value] = std::max(stored[peak.value], peak.stored);

  Ranges next = *this;
  ++next.attempts_;
  // Whatever was computed from an overflowed value says nothing.
  std::vector<bool> spoilt(magnitudes_.size());
  std::vector<int> underflowed;
  bool overflowed = false;
  // Values are numbered in the order of evaluation, and the backward phase's have not been computed yet.
  for (int i = 0; i < phase.end_value; ++i) {
    const RangeValue& value = plan_->values[i];
    spoilt[i] = std::ranges::any_of(value.operands, [&](int operand) { return spoilt[operand]; });
    if (spoilt[i]) continue;
    const auto found = stored.find(i);
    if (found != stored.end() && value.rule != Rule::kObserved) {
      spoilt[i] = std::isinf(found->second);
      next.measured_peaks_[i] =
          std::ldexp(spoilt[i] ? kOverflowGuess << attempts_ : found->second, ExponentOf(i));
      if (found->second > 0 && std::log2(found->second) < ComfortOf(*plan_, value.variable).retry_below) {
        underflowed.push_back(i);
      }
    }
    next.Estimate(i);
    if (value.rule == Rule::kRescaled || value.rule == Rule::kSaturated) {
      spoilt[i] = RescalingFailed(value, next.magnitudes_[i].peak);
    }
    overflowed |= spoilt[i];
  }
  if (overflowed || (!underflowed.empty() && attempts_ < kMaxRefinements)) {
    next.ChooseVariables(phase);
    const auto gains = [&](int value) { return next.ExponentOf(value) <= ExponentOf(value) - 4; };
    if (overflowed && (next.variables_ == variables_ || next.attempts_ == kMaxAttempts))
      return Verdict::kOutOfRange;
    if (overflowed || std::ranges::any_of(underflowed, gains)) {
      *this = next;
      return Verdict::kRetry;
    }
  }
  measured_peaks_ = next.measured_peaks_;
  return Verdict::kAccept;
}

}  // namespace ane
