#include "runtime/calls/calls.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <vector>

#include "runtime/calls/evaluation.h"
#include "runtime/calls/float32.h"
#include "runtime/calls/probe_inputs.h"
#include "runtime/checks/spot_check.h"
#include "runtime/staging/packed.h"
#include "runtime/staging/surface_array.h"

namespace ane {
namespace {

void CheckCount(const char* what, Arrays buffers, size_t expected) {
  if (buffers.size() == expected) return;
  throw std::invalid_argument("expected " + std::to_string(expected) + " " + what + ", got " +
                              std::to_string(buffers.size()));
}

void CheckHandle(const Array& buffer) {
  if (buffer.type == Array::Type::kU32 && buffer.count() == 2) return;
  throw std::invalid_argument("expected a handle, u32[2], got " + Describe({&buffer, 1}));
}

CacheHandle ReadHandle(const Array& buffer) {
  CheckHandle(buffer);
  CacheHandle handle;
  std::memcpy(&handle, buffer.data, sizeof handle);
  return handle;
}

void WriteHandle(CacheHandle handle, const Array& buffer) {
  std::memcpy(buffer.data, &handle, sizeof handle);
}

void CheckArrays(const Plan& plan, const std::vector<Transfer>& transfers, Arrays buffers) {
  for (const Transfer& transfer : transfers) CheckArray(buffers[transfer.buffer], LayoutOf(plan, transfer));
}

void CheckResults(const Plan& plan, const Phase& phase, Arrays results, bool allow_half) {
  for (const Array& result : results) {
    if (result.type == Array::Type::kF32 || (allow_half && result.type == Array::Type::kF16)) continue;
    throw std::invalid_argument("cannot write a result of " + Describe({&result, 1}));
  }
  CheckArrays(plan, phase.results, results);
}

size_t CountForwardOperands(const Plan& plan) {
  return plan.phases[0].operands.size() + 2 * plan.phases[0].weights.size();
}

// Checks and sorts the forward call's operands, with which `operands` begins. The call refers to `handles`.
PhaseCall BindForward(const Plan& plan, const Kernel& kernel, Arrays operands,
                      std::vector<CacheHandle>& handles) {
  const Phase& phase = plan.phases[0];
  const size_t inputs = phase.operands.size(), weights = phase.weights.size();
  for (const Array& handle : operands.subspan(inputs + weights, weights))
    handles.push_back(ReadHandle(handle));
  const PhaseCall call{phase,
                       kernel.name,
                       kernel.forward_mil,
                       operands.first(inputs),
                       operands.subspan(inputs, weights),
                       handles,
                       {},
                       nullptr,
                       MakeProbeInputs};
  CheckArrays(plan, phase.operands, call.operands);
  CheckArrays(plan, phase.weights, call.weights);
  return call;
}

// Counts and announces a call that goes to the float32 path, or refuses it.
void ReportCpuFallback(Runtime& runtime, const Kernel& kernel, Outcome outcome) {
  if (outcome == Outcome::kFloat32Requested) {
    runtime.AnnounceOnce("float32", "JAX_ANE_ARITHMETIC=float32 runs every kernel on the CPU");
  } else if (outcome == Outcome::kForwardMended) {
    ++runtime.stats().mended;
  } else if (outcome == Outcome::kNonFinite) {
    ++runtime.stats().nonfinite_calls;
    runtime.AnnounceOnce("non-finite", "kernel " + kernel.name +
                                           " received NaN or infinity; such calls run on the CPU in float32 "
                                           "and count in stats().nonfinite_calls");
  } else if (outcome == Outcome::kDeviceHung) {
    ++runtime.stats().fallbacks;
  } else if (runtime.options().device == Options::Choice::kAne) {
    throw std::runtime_error(
        "no scaling fits its values into float16, and JAX_ANE_DEVICE=ane forbids running it on the CPU; "
        "set JAX_ANE_DEVICE=auto to allow that");
  } else {
    ++runtime.stats().fallbacks;
    runtime.AnnounceOnce(
        "range " + kernel.name,
        "no scaling fits the values of kernel " + kernel.name +
            " into float16; such calls run on the CPU in float32 and count in stats().fallbacks");
  }
}

// Returns the factors of its results.
std::vector<float> RunInFloat32(Runtime& runtime, const Plan& plan, const PhaseCall& call) {
  const ResultBuffers results(call.results);
  ComputeInFloat32(runtime, plan, call, results);
  return Deliver(results, call.results);
}

CacheHandle SaveResiduals(Runtime& runtime, RunId run, const Kernel& kernel,
                          const std::shared_ptr<const Plan>& plan, const Evaluation& forward) {
  Residuals residuals{kernel.key, plan, forward.ranges(), std::vector<SharedSurface>(plan->slots.size()),
                      forward.baked()};
  const Phase& backward = plan->phases[1];
  for (int slot : backward.inputs) residuals.slots[slot] = forward.slots()[slot];
  for (const Transfer& transfer : backward.results) {
    for (const Window& window : transfer.windows) residuals.slots[window.slot] = forward.slots()[window.slot];
  }
  if (backward.peak_slot >= 0) residuals.slots[backward.peak_slot] = forward.slots()[backward.peak_slot];
  size_t size_bytes = sizeof residuals;
  for (const SharedSurface& surface : residuals.slots) size_bytes += surface ? surface->size_bytes() : 0;
  return runtime.residuals().Put(run, size_bytes, std::make_shared<const Residuals>(std::move(residuals)));
}

}  // namespace

void StageCall(Runtime& runtime, RunId run, const Layout& layout, Arrays operands, Arrays results) {
  const bool widens = operands.size() == 2 && IsPacked(operands[0]);
  CheckCount("operands", operands, 1 + widens);
  CheckCount("results", results, 1);
  const Array& weight = operands[0];
  CheckArray(weight, layout);
  CheckHandle(results[0]);
  // The kernel's own call reads a surface array in place, and unpacks a packed weight if nothing else has.
  if (SurfaceArray::Find(weight.data) || (IsPacked(weight) && !widens)) return WriteHandle(0, results[0]);

  // Evicting first frees the surfaces of the weight's previous values for its new ones.
  const size_t size_bytes = LayoutBytes(layout, Format::kHalf);
  runtime.weights().DropIf(
      [&](const StagedWeight& staged) { return staged.source == weight.data && staged.layout == layout; });
  runtime.weights().MakeRoom(run, size_bytes);
  WriteHandle(runtime.weights().Put(run, size_bytes, StageWeight(runtime, weight, layout)), results[0]);
}

void ForwardCall(Runtime& runtime, RunId run, const Kernel& kernel, Arrays operands, Arrays results) {
  const std::shared_ptr<const Plan> plan = runtime.PlanFor(kernel.key, kernel.plan);
  const bool saves_residuals = plan->phases.size() == 2 && results.size() > plan->phases[0].results.size();
  CheckCount("operands", operands, CountForwardOperands(*plan));
  CheckCount("results", results, plan->phases[0].results.size() + saves_residuals);
  std::vector<CacheHandle> handles;
  PhaseCall call = BindForward(*plan, kernel, operands, handles);
  call.results = results.first(results.size() - saves_residuals);
  CheckResults(*plan, call.phase, call.results, /*allow_half=*/false);
  if (saves_residuals) CheckHandle(results.back());

  runtime.pool().NoteRun(run);
  CacheHandle residuals = 0;
  Evaluation evaluation(runtime, *plan, Format::kHalf);
  const Outcome outcome = runtime.options().in_float32 ? Outcome::kFloat32Requested : evaluation.Run(call);
  evaluation.ReleaseWidenedWeights(call);
  if (outcome != Outcome::kDone) {
    ReportCpuFallback(runtime, kernel, outcome);
    RunInFloat32(runtime, *plan, call);
  } else if (SpotCheck(runtime, *plan, kernel, call, evaluation)) {
    residuals = kResidualsNotSaved;
  } else if (saves_residuals) {
    residuals = SaveResiduals(runtime, run, kernel, plan, evaluation);
  }
  if (saves_residuals) WriteHandle(residuals, results.back());
}

void BackwardCall(Runtime& runtime, const Kernel& kernel, Arrays operands, Arrays results) {
  const std::shared_ptr<const Plan> plan = runtime.PlanFor(kernel.key, kernel.plan);
  if (plan->phases.size() != 2) throw std::invalid_argument("the plan has no backward phase");
  const Phase& phase = plan->phases[1];
  const size_t handle_index = CountForwardOperands(*plan), count = phase.results.size();
  CheckCount("operands", operands, handle_index + 1 + phase.operands.size());
  CheckCount("results", results, count + 1);
  std::vector<CacheHandle> handles;
  const PhaseCall forward = BindForward(*plan, kernel, operands, handles);
  const PhaseCall backward{phase,
                           kernel.name,
                           kernel.backward_mil,
                           operands.subspan(handle_index + 1),
                           {},
                           {},
                           results.first(count),
                           &forward,
                           MakeProbeInputs};
  CheckArrays(*plan, phase.operands, backward.operands);
  CheckResults(*plan, phase, backward.results, /*allow_half=*/true);
  const Array& factors = results.back();
  if (factors.type != Array::Type::kF32 || factors.count() != static_cast<int64_t>(count)) {
    throw std::invalid_argument("expected an f32 factor for each result, got " + Describe({&factors, 1}));
  }

  const CacheHandle handle = ReadHandle(operands[handle_index]);
  const std::shared_ptr<const Residuals> residuals = runtime.residuals().Take(handle);
  std::optional<Evaluation> evaluation;
  Outcome outcome = Outcome::kDone;
  if (runtime.options().in_float32) {
    evaluation.emplace(runtime, *plan, Format::kHalf);
    outcome = Outcome::kFloat32Requested;
  } else if (residuals && residuals->key == kernel.key) {
    evaluation.emplace(runtime, *residuals).RestoreWeights(forward, phase);
  } else {
    if (handle != kResidualsNotSaved) ++runtime.stats().recomputes;
    outcome = evaluation.emplace(runtime, *plan, Format::kHalf).Run(forward);
    if (outcome == Outcome::kDone && WasMended(runtime, kernel, forward, *evaluation)) {
      outcome = Outcome::kForwardMended;
    }
  }
  if (outcome == Outcome::kDone) outcome = evaluation->Run(backward);
  evaluation->ReleaseWidenedWeights(forward);
  if (outcome != Outcome::kDone) ReportCpuFallback(runtime, kernel, outcome);
  const std::vector<float> found =
      outcome != Outcome::kDone
          ? RunInFloat32(runtime, *plan, backward)
          : SpotCheck(runtime, *plan, kernel, backward, *evaluation).value_or(evaluation->factors());
  std::ranges::copy(found, factors.as<float>());
}

}  // namespace ane
