#include "runtime/ranges/magnitudes.h"

#include <algorithm>
#include <cmath>

namespace ane {
namespace {

// Every function with the rule NearIdentity stays below kSlope * |x| for |x| < kNearZero.
constexpr double kNearZero = 0.25, kSlope = 1.25;

// A product in which zero times no bound is zero.
double Times(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

// The peak is the geometric mean of two cases: the factors' peaks meet, or one meets a typical element.
Magnitude ProductOf(const Magnitude& a, const Magnitude& b) {
  return {std::sqrt(std::max(a.peak * b.rms, a.rms * b.peak) * a.peak * b.peak), a.rms * b.rms};
}

// A factor that is far larger than its neighbours usually meets small values. A normalization's is huge for a
// dead channel.
Magnitude WithoutOutliers(const Magnitude& x) {
  return {std::max(x.peak / x.skew, x.rms) / x.skew, x.rms / x.skew};
}

struct Operands {
  const RangeValue& value;
  const std::vector<Size>& known;

  const Size& first() const { return known[value.operands.front()]; }
  const Size& last() const { return known[value.operands.back()]; }
};

// The peak and rms by each rule. Operands count as independent, with a few large elements each.
struct Estimate : Operands {
  Magnitude operator()(const rule::Observed&) const { return {}; }
  Magnitude operator()(const rule::Fixed& x) const { return {x.peak, x.rms}; }
  Magnitude operator()(const rule::Exponential& x) const { return {1, x.rms}; }
  Magnitude operator()(const rule::NearIdentity& x) const {
    return {std::min(first().peak, x.peak), std::min(first().rms, x.rms)};
  }
  Magnitude operator()(const rule::Scaled& x) const {
    return {first().peak * x.factor, first().rms * x.factor * x.density};
  }
  Magnitude operator()(const rule::Total& x) const {
    return {first().peak * x.peak_gain, first().rms * std::min<double>(x.rms_gain, x.length)};
  }
  Magnitude operator()(const rule::Sum&) const {
    Magnitude sum;
    for (int operand : value.operands) {
      sum = {std::hypot(sum.peak, known[operand].peak), std::hypot(sum.rms, known[operand].rms)};
    }
    return sum;
  }
  Magnitude operator()(const rule::Choice&) const {
    double peak = 0;
    for (int operand : value.operands) peak = std::max(peak, known[operand].peak);
    return {peak, (*this)(rule::Sum{}).rms / std::sqrt(value.operands.size())};
  }
  Magnitude operator()(const rule::Product&) const {
    return ProductOf(WithoutOutliers(first()), WithoutOutliers(last()));
  }
  // The peak is that of a random walk, or that of a single term.
  Magnitude operator()(const rule::Contraction& x) const {
    const Size &a = first(), &b = last();
    const Magnitude term = ProductOf(a, b);
    const double walk = std::sqrt(x.length);
    return {std::max(walk * x.correlation * std::min(a.peak * b.rms, a.rms * b.peak), term.peak),
            walk * term.rms};
  }
  Magnitude operator()(const rule::Power& x) const {
    if (first().rms == 0) return {};
    const double rms = std::pow(first().rms, x.power);
    return {x.power > 0 ? std::pow(first().peak, x.power) : 4 * rms, rms};
  }
  Magnitude operator()(const rule::Rescaled&) const { return first(); }
};

// The bound by each rule, from one of the two bounds of each operand.
struct Bound : Operands {
  double Size::*bound;

  double operator()(const rule::Observed&) const { return 0; }
  double operator()(const rule::Fixed& x) const { return x.bound.value_or(kNoBound); }
  double operator()(const rule::Exponential& x) const { return x.bound.value_or(kNoBound); }
  double operator()(const rule::NearIdentity& x) const {
    return first().*bound < kNearZero ? kSlope * (first().*bound) : x.bound.value_or(kNoBound);
  }
  double operator()(const rule::Scaled& x) const { return Times(first().*bound, x.factor); }
  double operator()(const rule::Total& x) const { return Times(first().*bound, x.length); }
  double operator()(const rule::Sum&) const {
    double total = 0;
    for (int operand : value.operands) total += known[operand].*bound;
    return total;
  }
  double operator()(const rule::Choice&) const {
    double largest = 0;
    for (int operand : value.operands) largest = std::max(largest, known[operand].*bound);
    return largest;
  }
  double operator()(const rule::Product&) const { return Times(first().*bound, last().*bound); }
  // A weighted average is no larger than its terms. Otherwise the Cauchy-Schwarz inequality gives the bound,
  // and it holds for every partial sum too.
  double operator()(const rule::Contraction& x) const {
    if (x.left.sum_is_bounded || x.right.sum_is_bounded) return Times(first().*bound, last().*bound);
    return Times(Norm(first(), x.length, x.left.stride), Norm(last(), x.length, x.right.stride));
  }
  double operator()(const rule::Power& x) const {
    return x.power > 0 ? std::pow(first().*bound, x.power) : kNoBound;
  }
  double operator()(const rule::Rescaled&) const { return first().*bound; }

  // Bounds the Euclidean norm of `length` elements of `x` that lie `stride` apart.
  double Norm(const Size& x, double length, std::optional<int64_t> stride) const {
    const double from_peak = std::sqrt(length) * (x.*bound);
    if (!stride || x.row_length == 0) return from_peak;
    if (*stride >= x.row_length) return std::min(from_peak, x.column_norm);
    const double span = (length - 1) * *stride + 1, row_length = x.row_length;
    const bool is_aligned =
        *stride == 1 && std::fmod(std::max(span, row_length), std::min(span, row_length)) == 0;
    const double rows_met = std::ceil(span / row_length) + !is_aligned;
    return std::min(from_peak, x.row_norm * std::sqrt(rows_met));
  }
};

}  // namespace

Size Derive(const RangeValue& value, const std::vector<Size>& known) {
  const Operands operands{value, known};
  Size size{std::visit(Estimate{operands}, value.rule), std::visit(Bound{operands, &Size::bound}, value.rule),
            std::visit(Bound{operands, &Size::expected_bound}, value.rule)};
  size.peak = std::min(size.peak, size.bound);
  size.rms = std::min(size.rms, size.peak);
  return size;
}

}  // namespace ane
