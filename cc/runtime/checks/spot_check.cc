#include "runtime/checks/spot_check.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <string>

#include "runtime/checks/judge.h"
#include "runtime/checks/lines.h"
#include "runtime/checks/spread.h"

namespace ane {
namespace {

constexpr double kPowerOfUnderflow = 3;  // Its error can grow with the cube of a signal.
// Such a check would set a run's peak of memory, and takes far longer than making the idle surfaces again.
constexpr size_t kLargeCheckBytes = 128 << 20;

bool IsReturned(const Kernel& kernel, const PhaseCall& call) { return kernel.is_returned && !call.forward; }

Subject SubjectOf(const Kernel& kernel, const PhaseCall& call) {
  const std::string key = kernel.key + (IsReturned(kernel, call) ? " returned" : "");
  return {"kernel", key, kernel.name, kernel.source, call.forward != nullptr};
}

// Tells a forward call from others by the peaks of its inputs and results.
size_t FingerprintOf(const Kernel& kernel, const PhaseCall& call, const Ranges& ranges) {
  size_t hash = SubjectOf(kernel, call).Hash();
  for (const auto* transfers : {&call.phase.operands, &call.phase.weights, &call.phase.results}) {
    for (const Transfer& x : *transfers) hash = 31 * hash + std::hash<double>()(ranges.PeakOf(x.value));
  }
  return hash;
}

size_t Float32Bytes(const Plan& plan) {
  size_t total = 0;
  for (const Slot& slot : plan.slots) total += SlotBytes(slot, Format::kFloat32);
  return total;
}

}  // namespace

std::optional<std::vector<float>> SpotCheck(Runtime& runtime, const Plan& plan, const Kernel& kernel,
                                            const PhaseCall& call, const Evaluation& done) {
  if (!AreChecksOn(runtime) || !kernel.is_checked || call.mil.empty()) return {};
  const Subject subject = SubjectOf(kernel, call);
  const double spread = SpreadOf(call, done.ranges());
  const bool is_returned = IsReturned(kernel, call);
  std::vector<double> signals = SignalsOf(call, done.ranges(), spread);
  if (is_returned) {
    for (const Transfer& result : call.phase.results) {
      std::ranges::copy(SignalsOfLines(call.results[result.buffer], done.ranges().PeakOf(result.value)),
                        std::back_inserter(signals));
    }
  }
  const CheckSchedule::Call scheduled{subject.Hash(), kernel.site, Float32Bytes(plan), signals,
                                      kPowerOfUnderflow};
  const bool is_due = runtime.checks().IsDue(scheduled);
  if (!is_due && spread < kTooWideSpread) return {};

  const Clock::time_point start = Clock::now();
  if (scheduled.cost_bytes >= kLargeCheckBytes) runtime.pool().Empty();
  const ResultBuffers references(call.results);
  const Finding finding = Judge(runtime, plan, call, done, references, {spread >= kWideSpread, is_returned});
  const int64_t cost_ns = std::chrono::nanoseconds(Clock::now() - start).count();
  runtime.stats().check_ns += cost_ns;
  const std::string cost = "takes " + std::to_string(1 + cost_ns / 1'000'000) + " ms more each time";
  if (Conclude(runtime, subject, scheduled, finding, cost)) {
    if (!call.forward) runtime.checks().NoteMended(FingerprintOf(kernel, call, done.ranges()));
    return Deliver(references, call.results);
  }
  if (!is_due && finding.severity <= 1) {
    runtime.AnnounceOnce("wide " + subject.Title(),
                         "the operands of " + subject.Title() +
                             " differ so much in size that each such call is compared with float32, which " +
                             cost + "; these count in stats().checks");
  }
  return {};
}

bool WasMended(Runtime& runtime, const Kernel& kernel, const PhaseCall& forward, const Evaluation& done) {
  return kernel.is_checked && runtime.checks().WasMended(FingerprintOf(kernel, forward, done.ranges()));
}

}  // namespace ane
