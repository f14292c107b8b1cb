#include "runtime/calls.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <vector>

#include "runtime/evaluation.h"
#include "runtime/loans.h"
#include "runtime/packed.h"
#include "runtime/rehearsal.h"
#include "runtime/spot_check.h"

namespace ane {
namespace {

void CheckCount(const char* what, Arrays buffers, size_t expected) {
  if (buffers.size() == expected) return;
  throw std::invalid_argument("expected " + std::to_string(expected) + " " + what + ", got " +
                              std::to_string(buffers.size()));
}

void CheckTicket(const Array& buffer) {
  if (buffer.type == Array::Type::kU32 && buffer.count() == 2) return;
  throw std::invalid_argument("expected a ticket, u32[2], got " + Describe({&buffer, 1}));
}

Ticket ReadTicket(const Array& buffer) {
  CheckTicket(buffer);
  Ticket ticket;
  std::memcpy(&ticket, buffer.data, sizeof ticket);
  return ticket;
}

void WriteTicket(Ticket ticket, const Array& buffer) { std::memcpy(buffer.data, &ticket, sizeof ticket); }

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

// Checks and sorts the forward call's operands, with which `operands` begins. The call refers to `tickets`.
PhaseCall BindForward(const Plan& plan, const Kernel& kernel, Arrays operands, std::vector<Ticket>& tickets) {
  const Phase& phase = plan.phases[0];
  const size_t inputs = phase.operands.size(), weights = phase.weights.size();
  for (const Array& ticket : operands.subspan(inputs + weights, weights))
    tickets.push_back(ReadTicket(ticket));
  const PhaseCall call{phase,
                       kernel.name,
                       kernel.forward_mil,
                       operands.first(inputs),
                       operands.subspan(inputs, weights),
                       tickets,
                       {},
                       nullptr,
                       Rehearse};
  CheckArrays(plan, phase.operands, call.operands);
  CheckArrays(plan, phase.weights, call.weights);
  return call;
}

// Counts and announces a call that goes to the float32 path, or refuses it.
void ReportWide(Runtime& runtime, const Kernel& kernel, Outcome outcome) {
  if (outcome == Outcome::kNotWanted) {
    runtime.AnnounceOnce("float32", "JAX_ANE_ARITHMETIC=float32 runs every kernel on the CPU");
  } else if (outcome == Outcome::kNonFinite) {
    ++runtime.stats().nonfinite_calls;
    runtime.AnnounceOnce("non-finite", "kernel " + kernel.name +
                                           " received NaN or infinity; such calls run on the CPU in float32 "
                                           "and count in stats().nonfinite_calls");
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

Ticket KeepTape(Runtime& runtime, RunId run, const Kernel& kernel, const std::shared_ptr<const Plan>& plan,
                const PhaseCall& call, const Evaluation& forward) {
  Tape tape{kernel.key, plan, forward.ranges(), std::vector<SharedSurface>(plan->slots.size()),
            forward.baked()};
  const Phase& backward = plan->phases[1];
  for (int slot : backward.inputs) tape.slots[slot] = forward.slots()[slot];
  for (const Transfer& transfer : call.phase.weights) {
    if (!IsPacked(call.weights[transfer.buffer])) continue;  // Those are wide for one call at a time.
    for (const Window& window : transfer.windows) tape.slots[window.slot] = nullptr;
  }
  for (const Transfer& transfer : backward.results) {
    for (const Window& window : transfer.windows) tape.slots[window.slot] = forward.slots()[window.slot];
  }
  if (backward.peak_slot >= 0) tape.slots[backward.peak_slot] = forward.slots()[backward.peak_slot];
  size_t size_bytes = sizeof tape;
  for (const SharedSurface& surface : tape.slots) size_bytes += surface ? surface->size_bytes() : 0;
  return runtime.tapes().Put(run, size_bytes, std::make_shared<const Tape>(std::move(tape)));
}

}  // namespace

void StageCall(Runtime& runtime, RunId run, const Layout& layout, Arrays operands, Arrays results) {
  CheckCount("operands", operands, 1);
  CheckCount("results", results, 1);
  const Array& weight = operands[0];
  CheckArray(weight, layout);
  CheckTicket(results[0]);
  // The kernel's own call binds or widens these.
  if (Loan::Find(weight.data) || IsPacked(weight)) return WriteTicket(0, results[0]);

  // Evicting first frees the surfaces of the weight's previous values for its new ones.
  const size_t size_bytes = LayoutBytes(layout, Format::kHalf);
  runtime.weights().DropIf(
      [&](const StagedWeight& staged) { return staged.source == weight.data && staged.layout == layout; });
  runtime.weights().MakeRoom(run, size_bytes);
  WriteTicket(runtime.weights().Put(run, size_bytes, StageWeight(runtime, weight, layout)), results[0]);
}

void ForwardCall(Runtime& runtime, RunId run, const Kernel& kernel, Arrays operands, Arrays results) {
  const std::shared_ptr<const Plan> plan = runtime.PlanFor(kernel.key, kernel.plan);
  const bool taped = plan->phases.size() == 2 && results.size() > plan->phases[0].results.size();
  CheckCount("operands", operands, CountForwardOperands(*plan));
  CheckCount("results", results, plan->phases[0].results.size() + taped);
  std::vector<Ticket> tickets;
  PhaseCall call = BindForward(*plan, kernel, operands, tickets);
  call.results = results.first(results.size() - taped);
  CheckResults(*plan, call.phase, call.results, /*allow_half=*/false);
  if (taped) CheckTicket(results.back());

  runtime.pool().NoteRun(run);
  Ticket tape = 0;
  Evaluation evaluation(runtime, *plan, Format::kHalf);
  const Outcome outcome = runtime.options().in_float32 ? Outcome::kNotWanted : evaluation.Run(call);
  if (outcome != Outcome::kDone) {
    ReportWide(runtime, kernel, outcome);
    Evaluation(runtime, *plan, Format::kWide).Run(call);
  } else {
    SpotCheck(runtime, *plan, kernel, call, evaluation);
    if (taped) tape = KeepTape(runtime, run, kernel, plan, call, evaluation);
  }
  if (taped) WriteTicket(tape, results.back());
}

void BackwardCall(Runtime& runtime, const Kernel& kernel, Arrays operands, Arrays results) {
  const std::shared_ptr<const Plan> plan = runtime.PlanFor(kernel.key, kernel.plan);
  if (plan->phases.size() != 2) throw std::invalid_argument("the plan has no backward phase");
  const Phase& phase = plan->phases[1];
  const size_t tape_index = CountForwardOperands(*plan), count = phase.results.size();
  CheckCount("operands", operands, tape_index + 1 + phase.operands.size());
  CheckCount("results", results, count + 1);
  std::vector<Ticket> tickets;
  const PhaseCall forward = BindForward(*plan, kernel, operands, tickets);
  const PhaseCall backward{phase,   kernel.name, kernel.backward_mil,  operands.subspan(tape_index + 1),
                           {},      {},          results.first(count), &forward,
                           Rehearse};
  CheckArrays(*plan, phase.operands, backward.operands);
  CheckResults(*plan, phase, backward.results, /*allow_half=*/true);
  const Array& factors = results.back();
  if (factors.type != Array::Type::kF32 || factors.count() != static_cast<int64_t>(count)) {
    throw std::invalid_argument("expected an f32 factor for each result, got " + Describe({&factors, 1}));
  }

  const Ticket ticket = ReadTicket(operands[tape_index]);
  const std::shared_ptr<const Tape> tape = runtime.tapes().Take(ticket);
  std::optional<Evaluation> evaluation;
  Outcome outcome = Outcome::kDone;
  if (runtime.options().in_float32) {
    outcome = Outcome::kNotWanted;
  } else if (tape && tape->key == kernel.key) {
    evaluation.emplace(runtime, *tape).RestoreWeights(forward, phase);
  } else {
    if (ticket != kNoTape) ++runtime.stats().recomputes;
    outcome = evaluation.emplace(runtime, *plan, Format::kHalf).Run(forward);
  }
  if (outcome == Outcome::kDone) outcome = evaluation->Run(backward);
  if (outcome != Outcome::kDone) {
    ReportWide(runtime, kernel, outcome);
    evaluation.emplace(runtime, *plan, Format::kWide).Run(forward);
    evaluation->Run(backward);
  } else {
    SpotCheck(runtime, *plan, kernel, backward, *evaluation);
  }
  std::ranges::copy(evaluation->factors(), factors.as<float>());
}

}  // namespace ane
