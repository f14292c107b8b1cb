#include "runtime/checks/judge.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/checks/lines.h"

namespace ane {
namespace {

constexpr double kAnyError = HUGE_VAL;
constexpr double kPlainlyRight = 0.05, kLineTolerance = 0.05;
// Pooling a smooth image meets so many near ties that this much of a cotangent may go to a neighbour.
constexpr double kMostFromCorners = 0.7;

// The relative L2 errors that are allowed. In a backward pass, rows far below the others add nothing to a
// weight's gradient.
struct Criterion {
  double Discrepancy::* measure;
  const char* where;
  double forward, forward_if_wide, backward, backward_if_wide;
};
constexpr Criterion kCriteria[] = {
    {&Discrepancy::whole, "", 0.02, 0.02, 0.03, 0.03},
    {&Discrepancy::smaller_rows, " in all but its largest rows", 0.1, 0.03, 0.1, 0.05},
    {&Discrepancy::many_rows, " in a tenth of its rows", 0.1, 0.03, kAnyError, 0.1},
    {&Discrepancy::many_columns, " in a tenth of its columns", kAnyError, 0.03, kAnyError, 0.1},
    {&Discrepancy::some_columns, " in some of its columns", kAnyError, 0.03, kAnyError, 0.05},
    {&Discrepancy::one_row, " in one row", kPlainlyWrong, kPlainlyWrong, kAnyError, kAnyError},
    {&Discrepancy::worst_row, " in one row", kAnyError, 0.05, kAnyError, kAnyError},
};

// Moves the inputs a few times as far as rounding to float16 does, and as far as float32's own rounding.
constexpr float kPastHalfRounding = 0x1p-9, kPastFloatRounding = 0x1p-23;

// The first criterion that is missed, or else the one that is nearest to it. `excused` is taken off each
// error.
Finding Weigh(const Discrepancy& found, const Discrepancy& excused, bool is_backward, bool is_wide) {
  Finding nearest;
  for (const Criterion& c : kCriteria) {
    const double tolerance =
        is_backward ? (is_wide ? c.backward_if_wide : c.backward) : (is_wide ? c.forward_if_wide : c.forward);
    if (tolerance == kAnyError) continue;
    const Finding finding{found.*c.measure, (found.*c.measure - excused.*c.measure) / tolerance, c.where};
    if (finding.severity > 1) return finding;
    if (finding.severity > nearest.severity) nearest = finding;
  }
  return nearest;
}

bool HasComparisons(const std::string& mil) {
  const auto has = [&](const char* operation) { return mil.find(operation) != std::string::npos; };
  return has("= greater") || has("= less") || has("= equal") || has("= not_equal");
}

// The float32 results of one call when its inputs are moved a little. Each is computed on first use.
class Neighbourhood {
 public:
  Neighbourhood(Runtime& runtime, const Plan& plan, const PhaseCall& call, const ResultBuffers& references)
      : runtime_(runtime), plan_(plan), call_(call), references_(references.arrays) {}

  // Whether the true result is zero, so that the reference is as much rounding noise as the device's result.
  bool IsTrulyZero(size_t result) {
    const Array& moved = At(kPastFloatRounding, barely_)[result];
    const std::span<const float> values(moved.as<float>(), moved.count());
    if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); })) return false;
    return std::ranges::all_of(values, std::logical_not()) ||
           Compare(moved, 1, references_[result]).whole > kPlainlyWrong;
  }

  // How far the result moves if values near the corner of a ReLU or a maximum fall on its other side. The
  // device's result is then the exact one for operands that differ by rounding, which is no fault.
  Discrepancy EffectOfCorners(size_t result) {
    const auto [above, below] = AroundRounding(result);
    const Array& reference = references_[result];
    std::vector<float> with_jumps(reference.count());
    for (int64_t i = 0; i < reference.count(); ++i) {
      with_jumps[i] = above.as<float>()[i] + (below.as<float>()[i] - reference.as<float>()[i]);
    }
    const Discrepancy jumps = Compare({reference.type, with_jumps.data(), reference.shape}, 1, reference);
    return AreJumps(jumps.whole, Compare(above, 1, below).whole) ? jumps : Discrepancy{};
  }

  // The result for inputs that are moved past their rounding, one way and the other.
  std::array<Array, 2> AroundRounding(size_t result) {
    return {At(kPastHalfRounding, above_)[result], At(-kPastHalfRounding, below_)[result]};
  }

 private:
  Arrays At(float perturbation, std::optional<ResultBuffers>& results) {
    if (!results) ComputeInFloat32(runtime_, plan_, call_, results.emplace(references_), perturbation);
    return results->arrays;
  }

  Runtime& runtime_;
  const Plan& plan_;
  const PhaseCall& call_;
  const Arrays references_;
  std::optional<ResultBuffers> barely_, above_, below_;
};

std::vector<Discrepancy> CompareAll(Arrays results, const Evaluation& evaluation, Arrays references) {
  std::vector<Discrepancy> found;
  for (size_t i = 0; i < results.size(); ++i) {
    found.push_back(Compare(results[i], evaluation.factors()[i], references[i]));
  }
  return found;
}

// A result that the device has plainly wrong, and the emulator right from the very same surfaces.
std::optional<Finding> FindFault(Runtime& runtime, const PhaseCall& call, Evaluation evaluation,
                                 Arrays references, const std::vector<Discrepancy>& found) {
  const auto is_plainly_wrong = [](const Discrepancy& x) { return x.one_row > kPlainlyWrong; };
  if (runtime.device().name() == "emulator" || std::ranges::none_of(found, is_plainly_wrong)) return {};
  const std::unique_ptr<Device> emulator = runtime.NewEmulator();
  const ResultBuffers results(call.results, /*keeps_half=*/true);
  evaluation.RestoreWeights(call.forward ? *call.forward : call, call.phase);
  evaluation.Replay(WritingTo(call, results.arrays),
                    *emulator->Load({call.name, runtime.programs().CodeOf(call.mil), ""}));
  const std::vector<Discrepancy> emulated = CompareAll(results.arrays, evaluation, references);
  for (size_t i = 0; i < found.size(); ++i) {
    if (!is_plainly_wrong(found[i]) || emulated[i].one_row > kPlainlyRight) continue;
    const bool is_all_over = found[i].whole > kPlainlyWrong;
    return Finding{is_all_over ? found[i].whole : found[i].one_row, kAnyError,
                   is_all_over ? "" : " in one row", true};
  }
  return {};
}

}  // namespace

Finding Judge(Runtime& runtime, const Plan& plan, const PhaseCall& call, const Evaluation& done,
              const ResultBuffers& references, Strictness strictness) {
  ComputeInFloat32(runtime, plan, call, references);
  const std::vector<Discrepancy> found = CompareAll(call.results, done, references.arrays);
  if (const auto fault = FindFault(runtime, call, done, references.arrays, found)) return *fault;

  const bool has_corners = HasComparisons(call.mil) || (call.forward && HasComparisons(call.forward->mil));
  Neighbourhood nearby(runtime, plan, call, references);
  Finding worst;
  for (size_t i = 0; i < found.size() && worst.severity <= 1; ++i) {
    Finding finding = Weigh(found[i], {}, call.forward, strictness.is_wide);
    if (found[i].whole > 1 && nearby.IsTrulyZero(i)) continue;
    if (finding.severity > 1 && has_corners && found[i].whole < kMostFromCorners) {
      finding = Weigh(found[i], nearby.EffectOfCorners(i), call.forward, strictness.is_wide);
    }
    const auto worst_line = [&](Arrays moved) {
      return WorstLine(call.results[i], references.arrays[i], moved, has_corners);
    };
    if (finding.severity <= 1 && strictness.is_returned) {
      double error = worst_line({});
      if (error > kLineTolerance / 2) error = worst_line(nearby.AroundRounding(i));
      if (error / kLineTolerance > finding.severity)
        finding = {error, error / kLineTolerance, " in one row or column"};
    }
    if (finding.severity > worst.severity) worst = finding;
  }
  return worst;
}

}  // namespace ane
