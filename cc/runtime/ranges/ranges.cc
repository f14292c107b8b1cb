#include "runtime/ranges/ranges.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace ane {
namespace {

// The largest stored value that a bound may allow: of an element, and of a sum in the engine's accumulator.
// The rest of the range is left for rounding.
constexpr double kElementLimit = 63'000, kSumLimit = 31'500;
// The largest stored value that an estimated peak may reach. Above 4094, products with int8 weights overflow
// on some chips.
constexpr double kEstimateLimit = 4000;

// The least stored rms at which a value keeps its digits. For a contraction it is the rms of the terms,
// because the accumulator rounds each term to a multiple of 2^-16.
struct Floors {
  double element, term;
};
constexpr Floors kForward = {0x1p-4, 0x1p-6};
constexpr Floors kCotangent = {0x1p-3, 0x1p-3};  // Cotangents differ more from row to row.
constexpr double kComfort = 16;  // How many times above its floor a forward value goes if it safely can.

// Exponents leave room for a reported peak to be this many times its estimate.
constexpr double kExpectedExcess = 8;
// The most powers of two by which a total is scaled down, beyond its estimate, so that its bound fits too.
constexpr double kTotalSpare = 2;

constexpr int kMaxAttempts = 12;
constexpr int kMaxRefinements = 3;  // After so many attempts, an underflow is no reason to try again.
constexpr int kLeastGain = 3;       // Gaining fewer bits than this is not worth another attempt.
// The stored peak that is assumed after a first overflow. It doubles with each attempt.
constexpr int kOverflowGuess = 1 << 17;
constexpr double kUnderflowGuess = 0x1p-24;  // The one assumed for an exponential that came out as zero.
constexpr int64_t kMaxExponent = 1 << 16;    // Beyond any magnitude, and safe to compute with in an int.
constexpr double kLeastRescaledPeak = 0x1p-6;
constexpr int kLog2LargestMultiplier = 15;  // The largest power of two in float16.
constexpr int kLog2LeastUsefulPeak = -15;   // A peak this small still has nine bits.

int FactorOf(const Exponent& exponent, int variable) {
  for (const auto& term : exponent.terms) {
    if (term.variable == variable) return term.factor;
  }
  return 0;
}

// Whether it is a constant, at any exponent. One that underflows beside what it is added to does no harm.
bool IsConstant(const Plan& plan, const RangeValue& value) {
  if (value.As<rule::Rescaled>()) return IsConstant(plan, plan.values[value.operands.front()]);
  return value.As<rule::Fixed>() && value.operands.empty();
}

bool MayOverflow(const RangeValue& value) {
  const auto* rescaled = value.As<rule::Rescaled>();
  return rescaled && rescaled->may_overflow;
}

// Whether its elements are long sums, inside which an overflow may vanish.
bool Accumulates(const RangeValue& value) { return value.As<rule::Contraction>() || value.As<rule::Total>(); }

double LimitOf(const RangeValue& value) { return Accumulates(value) ? kSumLimit : kElementLimit; }

// The size of most elements. It lies below the rms if a few elements dominate that, as in the gradient of a
// cross-entropy.
double Typical(Magnitude x) { return x.rms * std::min(1.0, 4 * x.rms / x.peak); }

// The least stored rms at which the value keeps its digits.
double FloorOf(const RangeValue& value, Floors floors) {
  const auto* contraction = value.As<rule::Contraction>();
  return contraction ? std::sqrt(contraction->length) * floors.term : floors.element;
}

// A reported peak below this, as stored, shows that too many digits were lost.
double LeastPeak(const RangeValue& value) {
  const bool is_strict = value.As<rule::Contraction>() || value.As<rule::Exponential>();
  return FloorOf(value, kForward) / (is_strict ? 1 : 8);
}

// What the values that one variable controls ask of it, as changes to its preferred value. Raising the
// variable makes the stored values smaller.
struct Demands {
  static constexpr double kAny = std::numeric_limits<double>::infinity();
  // In falling order of importance.
  double to_fit = -kAny;         // At least this, or a value is expected to overflow.
  double to_keep_digits = kAny;  // At most this, or a value underflows.
  double to_be_sure = -kAny;     // At least this, for bounds to rule out an overflow.
  double for_comfort = 0;        // At most this, to stay well above the floors.

  int Steps() const {
    const double steps = std::max(to_fit, std::min(to_keep_digits, std::max(to_be_sure, for_comfort)));
    return std::isfinite(steps) ? static_cast<int>(std::clamp<double>(steps, -kMaxExponent, kMaxExponent))
                                : 0;
  }
};

}  // namespace

int WeightExponent(Magnitude magnitude) {
  if (magnitude.peak == 0 || (magnitude.rms >= 0x1p-9 && magnitude.peak <= 0x1p6)) return 0;
  // Small weights are scaled up to an rms of 1/16. Large ones are scaled down no further than to a peak of
  // 64, since the weight may be a mask, which the program must be able to scale back.
  const int peak = std::ilogb(magnitude.peak);
  return std::max(peak - 10, std::min(std::ilogb(magnitude.rms) + 4, std::max(peak - 5, 0)));
}

Ranges::Ranges(const Plan& plan)
    : plan_(&plan),
      variables_(plan.variables.size()),
      sizes_(plan.values.size()),
      measured_peaks_(plan.values.size(), -1),
      is_reported_(plan.values.size()) {}

void Ranges::ObserveWeight(int value, Magnitude magnitude) {
  ObserveOperand(value, magnitude);
  for (const auto& term : plan_->values[value].exponent.terms) {
    variables_[term.variable] = WeightExponent(magnitude);
  }
}

void Ranges::ObserveOperand(int value, Magnitude magnitude) {
  sizes_[value] = {magnitude, magnitude.peak, magnitude.peak};
}

int Ranges::Evaluate(const Exponent& exponent) const {
  int64_t sum = exponent.constant;
  for (const auto& term : exponent.terms) sum += int64_t{term.factor} * variables_[term.variable];
  return static_cast<int>(std::clamp(sum, -kMaxExponent, kMaxExponent));
}

int Ranges::ExponentOf(int value) const { return Evaluate(plan_->values[value].exponent); }

double Ranges::Stored(int value, double real) const { return std::ldexp(real, -ExponentOf(value)); }

double Ranges::ValueOf(const Scalar& scalar) const {
  const int exponent = Evaluate(scalar.exponent);
  return scalar.is_linear ? scalar.coefficient * exponent : std::ldexp(scalar.coefficient, exponent);
}

void Ranges::Update(int value) {
  if (plan_->values[value].As<rule::Observed>()) return;
  Size& size = sizes_[value] = Derive(plan_->values[value], sizes_);
  if (const double peak = measured_peaks_[value]; peak >= 0) {
    // A peak far above its estimate is usually a few outliers, which raise the rms less.
    const double ratio = size.peak > 0 ? peak / size.peak : 0;
    size = {{peak, ratio > 0 ? size.rms * std::min(ratio, std::sqrt(ratio)) : peak / 4}, peak, peak};
    if (plan_->values[value].As<rule::Power>()) size.skew = std::sqrt(std::max(ratio, 1.0));
  } else if (is_reported_[value]) {
    size.expected_bound = std::min(size.expected_bound, kExpectedExcess * size.peak);
  }
}

// A reported peak shows the overflow of an element, but not always that of a partial sum.
bool Ranges::NeedsProof(int value) const {
  const RangeValue& described = plan_->values[value];
  return described.needs_proof && (Accumulates(described) || !is_reported_[value]);
}

// A few times the largest term that a contraction is known, or expected, to have.
double Ranges::LargeTerms(const RangeValue& value) const {
  if (!value.As<rule::Contraction>()) return 0;
  return 2 * sizes_[value.operands.front()].peak * sizes_[value.operands.back()].peak;
}

// For each value, how many times larger than itself the sums are into which it goes. A small term of a large
// sum needs that many times less precision.
std::vector<double> Ranges::Dilutions() const {
  std::vector<double> dilutions(sizes_.size(), kNoBound);
  for (const Phase& phase : plan_->phases) {
    for (const Transfer& result : phase.results) dilutions[result.value] = 1;
  }
  for (int i = std::ssize(sizes_) - 1; i >= 0; --i) {
    const RangeValue& value = plan_->values[i];
    const bool is_linear =
        value.As<rule::Sum>() || value.As<rule::Contraction>() || value.As<rule::Rescaled>();
    for (int operand : value.operands) {
      double dilution = 1;
      if (is_linear && value.variable >= 0 && value.variable == plan_->values[operand].variable) {
        dilution = dilutions[i];
        if (value.As<rule::Sum>() && sizes_[operand].rms > 0) dilution *= sizes_[i].rms / sizes_[operand].rms;
      }
      dilutions[operand] = std::min(dilutions[operand], std::max(dilution, 1.0));
    }
  }
  return dilutions;
}

void Ranges::ChooseVariable(int variable, std::span<const double> dilutions) {
  const RangeVariable& choice = plan_->variables[variable];
  const Floors floors = choice.is_cotangent ? kCotangent : kForward;
  variables_[variable] = Evaluate(choice.preferred);
  Demands demands;
  if (choice.is_cotangent) demands.for_comfort = -Demands::kAny;
  if (choice.is_centered) demands.for_comfort = Demands::kAny;
  for (int i = 0; i < std::ssize(sizes_); ++i) {
    const RangeValue& value = plan_->values[i];
    const Size& size = sizes_[i];
    if (value.variable != variable) continue;
    const int factor = std::max(1, FactorOf(value.exponent, variable));
    const auto steps = [&](double real, double stored) {
      return (std::log2(real / stored) - ExponentOf(i)) / factor;
    };
    const auto at_least = [](double& demand, double count) { demand = std::max(demand, std::ceil(count)); };
    const auto at_most = [](double& demand, double count) { demand = std::min(demand, std::floor(count)); };
    // Proofs come before the test below, since an estimate may be zero where the bound is not.
    const Size own = value.As<rule::Observed>() ? size : Derive(value, sizes_);
    if (NeedsProof(i) && std::isfinite(own.expected_bound))
      at_least(demands.to_fit, steps(own.expected_bound, LimitOf(value)));
    if (!std::isnormal(size.peak) || !std::isnormal(size.rms)) continue;

    if (value.As<rule::Exponential>()) {  // Scaled up if it turns out small, and never down.
      at_most(demands.to_keep_digits, steps(size.peak, floors.element));
      continue;
    }
    if (!MayOverflow(value)) {
      const double by_estimate = steps(size.peak, kEstimateLimit),
                   by_bound = steps(own.bound, LimitOf(value));
      at_least(demands.to_fit, Accumulates(value) ? by_estimate : std::min(by_estimate, by_bound));
      at_least(demands.to_fit, steps(std::min(LargeTerms(value), own.bound), kSumLimit));
      // The terms of a total are often squares, which have no range to spare.
      const double spare = value.As<rule::Total>() ? kTotalSpare / factor : Demands::kAny;
      at_least(demands.to_be_sure, std::clamp(by_bound, by_estimate, by_estimate + spare));
    }
    if (IsConstant(*plan_, value)) continue;
    if (!MayOverflow(value)) {
      const double floor = FloorOf(value, floors) / dilutions[i];
      const bool is_measured_cotangent = choice.is_cotangent && value.As<rule::Observed>();
      at_most(demands.to_keep_digits, steps(is_measured_cotangent ? Typical(size) : size.rms, floor));
      at_most(demands.for_comfort, steps(size.rms, kComfort * floor));
    }
    if (!value.As<rule::Rescaled>()) continue;
    // The multiplier that rescales it must fit in float16. That limits how far it is scaled up, provided that
    // its source has a fixed exponent by now and has kept its digits.
    const int source = value.operands.front();
    const std::vector<Exponent::Term>& terms = plan_->values[source].exponent.terms;
    const bool is_settled = terms.empty() || terms.back().variable < variable;
    if (is_settled && std::log2(Stored(source, size.peak)) >= kLog2LeastUsefulPeak) {
      at_least(demands.to_fit,
               static_cast<double>(ExponentOf(source) - ExponentOf(i) - kLog2LargestMultiplier) / factor);
    }
  }
  variables_[variable] += demands.Steps();
}

void Ranges::ChooseVariables(const Phase& phase) {
  for (int i = 0; i < std::ssize(sizes_); ++i) Update(i);
  const std::vector<double> dilutions = Dilutions();
  for (int variable : phase.variables) ChooseVariable(variable, dilutions);
}

void Ranges::Choose(const Phase& phase) {
  attempts_ = 0;
  for (int value : phase.checked) is_reported_[value] = true;
  for (const Transfer& result : phase.results) is_reported_[result.value] = true;
  ChooseVariables(phase);
}

// Whether the value may have overflowed unseen, given what is known of its operands.
bool Ranges::HasFailed(int i) const {
  const RangeValue& value = plan_->values[i];
  if (value.As<rule::Observed>()) return false;
  const double bound = Derive(value, sizes_).bound;
  if (NeedsProof(i) && Stored(i, bound) > LimitOf(value)) return true;
  const bool has_multiplier = value.As<rule::Rescaled>() && !IsConstant(*plan_, value) && bound > 0;
  return has_multiplier && ExponentOf(value.operands.front()) - ExponentOf(i) > kLog2LargestMultiplier;
}

// One chip is reported to turn a sum that overflows into zero, which no peak would show. So unless a bound
// rules that out, a contraction is suspect if it comes near the limit, or is all zeros.
bool Ranges::IsSuspect(int i, double stored_peak) const {
  const RangeValue& value = plan_->values[i];
  if (!value.As<rule::Contraction>()) return false;
  if (Stored(i, Derive(value, sizes_).bound) <= kSumLimit) return false;
  return stored_peak == 0 || 2 * stored_peak > kSumLimit || Stored(i, LargeTerms(value)) > 2 * kSumLimit;
}

// Whether a cotangent, whose peak has been reported, was scaled so far down for a bound to fit that a product
// would flush much of it to zero.
bool Ranges::HasUnderflowed(int i) const {
  const RangeValue& value = plan_->values[i];
  if (!value.As<rule::Rescaled>() || MayOverflow(value) || measured_peaks_[value.operands.front()] <= 0)
    return false;
  if (value.variable < 0 || !plan_->variables[value.variable].is_cotangent) return false;
  const double peak = Stored(i, sizes_[i].peak);
  return peak < kLeastRescaledPeak && peak * Dilutions()[i] < kLeastRescaledPeak;
}

// The terms of a sum need no overflow checks of their own, since an infinite term makes the sum infinite. The
// sum's peak then stands in for that of each contraction among them that has no proof.
void Ranges::AttributeToTerms(std::map<int, double>& peaks) const {
  for (auto sum = peaks.rbegin(); sum != peaks.rend(); ++sum) {
    if (!plan_->values[sum->first].As<rule::Sum>()) continue;
    for (int i : plan_->values[sum->first].operands) {
      const RangeValue& term = plan_->values[i];
      if (!term.needs_proof && (term.As<rule::Contraction>() || term.As<rule::Sum>()))
        peaks.emplace(i, sum->second);
    }
  }
}

Ranges::Verdict Ranges::Review(const Phase& phase, std::span<const Peak> peaks) {
  std::map<int, double> stored;
  for (const Peak& peak : peaks) stored[peak.value] = std::max(stored[peak.value], peak.stored);

  AttributeToTerms(stored);
  Ranges next = *this;
  ++next.attempts_;
  // Values that overflowed, or were computed from one that did. Their reported peaks mean nothing.
  std::vector<bool> invalid(sizes_.size());
  std::vector<int> too_low, suspects;
  // Values are numbered in the order of evaluation, and the backward phase's have not been computed yet.
  for (int i = 0; i < phase.end_value; ++i) {
    const RangeValue& value = plan_->values[i];
    invalid[i] = std::ranges::any_of(value.operands, [&](int operand) { return invalid[operand]; }) ||
                 next.HasFailed(i);
    const auto found = stored.find(i);
    if (!invalid[i] && found != stored.end() && !value.As<rule::Observed>()) {
      double peak = found->second;
      if ((invalid[i] = std::isinf(peak))) {
        peak = kOverflowGuess << attempts_;
      } else if (next.IsSuspect(i, peak)) {
        suspects.push_back(i);
        invalid[i] = value.variable < 0;  // No other attempt could clear it.
        if (peak == 0) peak = kOverflowGuess << attempts_;
      } else if (value.As<rule::Exponential>()) {
        peak = std::max(peak, kUnderflowGuess);
      }
      if (peak > 0 && peak < LeastPeak(value)) too_low.push_back(i);
      next.measured_peaks_[i] = std::ldexp(peak, ExponentOf(i));
    }
    next.Update(i);
    if (!invalid[i] && next.HasUnderflowed(i)) too_low.push_back(i);
  }

  const bool overflowed = std::ranges::count(invalid, true) > 0, may_refine = attempts_ < kMaxRefinements;
  if (overflowed || (may_refine && !(too_low.empty() && suspects.empty()))) {
    next.ChooseVariables(phase);
    if (overflowed && (next.variables_ == variables_ || next.attempts_ == kMaxAttempts))
      return Verdict::kOutOfRange;
    const auto grows = [&](int value) { return next.ExponentOf(value) <= ExponentOf(value) - kLeastGain; };
    const auto shrinks = [&](int value) { return next.ExponentOf(value) > ExponentOf(value); };
    if (overflowed || std::ranges::any_of(too_low, grows) || std::ranges::any_of(suspects, shrinks)) {
      *this = next;
      return Verdict::kRetry;
    }
  }
  measured_peaks_ = next.measured_peaks_;
  return Verdict::kAccept;
}

}  // namespace ane
