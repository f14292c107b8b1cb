#include "runtime/calls/evaluation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>
#include <random>
#include <stdexcept>
#include <utility>

#include "base/buffer.h"
#include "base/half.h"
#include "runtime/staging/packed.h"
#include "runtime/staging/surface_array.h"

namespace ane {
namespace {

using Access = Surface::Access;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kHalfOverflow = 65520;  // The least that rounds to infinity.

// A float32 slot. These are rare, so they are not pooled.
class HostSurface : public Surface {
 public:
  explicit HostSurface(size_t size_bytes) : size_(size_bytes) {}

  size_t size_bytes() const override { return size_; }
  void* Lock(Access) override { return memory_.Reserve<std::byte>(size_); }
  void Unlock(Access) noexcept override {}

 private:
  size_t size_;
  Buffer memory_;
};

// Storage whose surfaces stay locked for its life.
class LockedStorage : public Storage {
 public:
  LockedStorage(std::span<const SharedSurface> surfaces, Format slot_format, Access access)
      : Storage{slot_format, {}} {
    for (const SharedSurface& surface : surfaces) {
      bases.push_back(locks_.emplace_back(*surface, access).data<void>());
    }
  }

 private:
  std::deque<SurfaceLock> locks_;
};

std::vector<SharedSurface> SurfacesOf(const Transfer& transfer, const std::vector<SharedSurface>& slots) {
  std::vector<SharedSurface> surfaces;
  for (const Window& window : transfer.windows) surfaces.push_back(slots[window.slot]);
  return surfaces;
}

size_t ChannelBytes(const Slot& slot, Format format) {
  return SlotBytes({1, slot.rows, slot.columns}, format);
}

SharedWeight Convert(Runtime& runtime, const Array& weight, const Layout& layout, Baking baking) {
  SurfacePool& pool = runtime.pool();
  Stopwatch stopwatch(runtime.stats().staging_ns);
  std::vector<SharedSurface> surfaces;
  for (const Tile& tile : layout) surfaces.push_back(pool.Take(SlotBytes(tile.slot(), Format::kHalf)));

  const LockedStorage storage(surfaces, Format::kHalf, Access::kWrite);
  const std::optional<Magnitude> magnitude = MeasureAndStage(weight, layout, storage);
  runtime.stats().weight_bytes_staged += LayoutBytes(layout, Format::kHalf);
  if (const int exponent = magnitude ? WeightExponent(*magnitude) : 0; exponent != 0) {
    Stage(weight, layout, exponent, storage);
    runtime.stats().weight_bytes_staged += LayoutBytes(layout, Format::kHalf);
  }
  return std::make_shared<const StagedWeight>(StagedWeight{weight.data, layout, magnitude, surfaces, baking});
}

}  // namespace

SharedWeight StageWeight(Runtime& runtime, const Array& weight, const Layout& layout) {
  if (SurfaceArray::Find(weight.data)) {
    runtime.AnnounceOnce("surface array",
                         "a kernel needs a SurfaceArray in another layout, so every call stages all of it; "
                         "give its last two axes multiples of 32, and use it without reshaping");
    return Convert(runtime, weight, layout, Baking::kNone);  // Its values change, pinned or not.
  }
  const auto announce = [&] {
    runtime.AnnounceOnce(
        "frozen in place",
        "a kernel cannot read a frozen " + Describe({&weight, 1}) +
            " where it lies, so it is staged for each use; docs/memory.md says which can be");
  };
  return runtime.residents().Get(
      weight, layout, [&](Baking baking) { return Convert(runtime, weight, layout, baking); }, announce);
}

Evaluation::Evaluation(Runtime& runtime, const Plan& plan, Format format, float perturbation)
    : runtime_(runtime),
      plan_(plan),
      format_(format),
      perturbation_(perturbation),
      ranges_(plan),
      slots_(plan.slots.size()) {}

Evaluation::Evaluation(Runtime& runtime, const Residuals& residuals)
    : runtime_(runtime),
      plan_(*residuals.plan),
      format_(Format::kHalf),
      ranges_(residuals.ranges),
      slots_(residuals.slots),
      baked_(residuals.baked) {}

Outcome Evaluation::Run(const PhaseCall& call) {
  const Phase& phase = call.phase;
  if (call.mil.empty() && !phase.outputs.empty())
    throw std::invalid_argument("a phase has outputs but no MIL");
  runtime_.device();  // Opening it is not staging.
  std::vector<Input> inputs;
  if (!Observe(call, inputs)) return Outcome::kNonFinite;
  if (format_ == Format::kHalf) ranges_.Choose(phase);

  for (int slot : phase.outputs) slots_[slot] = NewSlot(slot, runtime_.output_pool());
  for (int slot : phase.zeros) {
    const SurfaceLock lock(*(slots_[slot] = NewSlot(slot)), Access::kWrite);
    std::memset(lock.data<void>(), 0, SlotBytes(plan_.slots[slot], format_));
  }
  for (;; ++runtime_.stats().retries) {
    if (!FillInputs(inputs)) return Outcome::kOutOfRange;
    FillScalars(phase);
    try {
      if (!call.mil.empty()) format_ == Format::kHalf ? EvaluateOnDevice(call) : EvaluateInFloat32(call);
    } catch (const DeviceError& error) {
      if (error.kind != DeviceError::Kind::kHung || runtime_.options().device == Options::Choice::kAne) throw;
      // An error would cost the caller its donated arrays, and with them the chance to save. The float32 path
      // uses no pooled surface, to which the hung call might yet write.
      runtime_.AnnounceOnce("hang", std::string("warning: ") + error.what() +
                                        ". Until then, calls run on the CPU and count in stats().fallbacks.");
      return Outcome::kDeviceHung;
    }
    Peaks peaks;
    ReadResults(call, peaks);
    if (format_ == Format::kFloat32) return Outcome::kDone;
    ReadPeaks(phase, peaks);
    if (runtime_.uses_null_device()) return Outcome::kDone;  // Its peaks mean nothing.
    const Ranges::Verdict verdict = ranges_.Review(phase, peaks);
    if (verdict == Ranges::Verdict::kAccept) return Outcome::kDone;
    if (verdict == Ranges::Verdict::kOutOfRange) return Outcome::kOutOfRange;
  }
}

void Evaluation::Replay(const PhaseCall& call, Executable& program) {
  std::vector<Surface*> inputs, outputs;
  for (int slot : call.phase.inputs) inputs.push_back(slots_[slot].get());
  for (int slot : call.phase.outputs) outputs.push_back((slots_[slot] = NewSlot(slot)).get());
  program.Evaluate(inputs, outputs);
  Peaks ignored;
  ReadResults(call, ignored);
}

void Evaluation::ReleaseWidenedWeights(const PhaseCall& forward) {
  for (const Transfer& transfer : forward.phase.weights) {
    if (!IsPacked(forward.weights[transfer.buffer])) continue;
    runtime_.weights().Take(forward.handles[transfer.buffer]);
    for (const Window& window : transfer.windows) slots_[window.slot] = nullptr;
  }
}

void Evaluation::RestoreWeights(const PhaseCall& forward, const Phase& phase) {
  std::vector<Input> inputs;
  for (const Transfer& transfer : forward.phase.weights) {
    const auto is_missing = [&](const Window& window) {
      return !slots_[window.slot] && std::ranges::count(phase.inputs, window.slot) > 0;
    };
    if (std::ranges::none_of(transfer.windows, is_missing)) continue;
    Input& input = inputs.emplace_back(Input{transfer, forward.weights[transfer.buffer],
                                             runtime_.stats().weight_bytes_staged, 0, std::nullopt});
    const SharedWeight staged = runtime_.weights().Find(forward.handles[transfer.buffer]);
    if (staged && staged->magnitude && staged->layout == LayoutOf(plan_, transfer)) Bind(input, staged);
  }
  FillInputs(inputs);
}

// Lists the phase's inputs. For the device it also measures them, and returns false if one is not finite.
bool Evaluation::Observe(const PhaseCall& call, std::vector<Input>& inputs) {
  Stats& stats = runtime_.stats();
  for (const Transfer& transfer : call.phase.operands) {
    Input& input = inputs.emplace_back(
        Input{transfer, call.operands[transfer.buffer], stats.activation_bytes_moved, 0, std::nullopt});
    if (format_ == Format::kFloat32) continue;
    Stopwatch stopwatch(stats.staging_ns);
    const std::optional<Magnitude> magnitude = Measure(input.buffer, LayoutOf(plan_, transfer));
    if (!magnitude) return false;
    ranges_.ObserveOperand(transfer.value, *magnitude);
    input.peak = magnitude->peak;
  }
  for (const Transfer& transfer : call.phase.weights) {
    Input& input = inputs.emplace_back(
        Input{transfer, call.weights[transfer.buffer], stats.weight_bytes_staged, 0, std::nullopt});
    if (format_ == Format::kFloat32) continue;
    const Layout layout = LayoutOf(plan_, transfer);
    if (const auto shared = SurfaceArray::Find(input.buffer.data);
        shared && FillsItsSlot(input.buffer, layout)) {
      ranges_.ObserveOperand(transfer.value, shared->magnitude);  // Unlike a weight's, its exponent stays 0.
      input.peak = shared->magnitude.peak;
      input.exponent = 0;
      slots_[transfer.windows[0].slot] = shared->surface;
      continue;
    }
    SharedWeight staged = runtime_.weights().Find(call.handles[transfer.buffer]);
    if (!staged || staged->layout != layout) staged = StageWeight(runtime_, input.buffer, layout);
    if (!staged->magnitude) return false;
    ranges_.ObserveWeight(transfer.value, *staged->magnitude);
    Bind(input, staged);
  }
  return true;
}

// Puts a finite staged weight into the input's slots.
void Evaluation::Bind(Input& input, const SharedWeight& staged) {
  input.peak = staged->magnitude->peak;
  input.exponent = WeightExponent(*staged->magnitude);
  for (size_t i = 0; i < staged->surfaces.size(); ++i) {
    const int slot = input.transfer.windows[i].slot;
    slots_[slot] = staged->surfaces[i];
    if (staged->baking != Baking::kNone) baked_[slot] = {staged, i};
  }
}

SharedSurface Evaluation::NewSlot(int slot, SurfacePool& pool) {
  const size_t size_bytes = SlotBytes(plan_.slots[slot], format_);
  return format_ == Format::kHalf ? pool.Take(size_bytes) : std::make_shared<HostSurface>(size_bytes);
}

// Stages the inputs whose slots do not hold them at their present exponents. Returns false if one overflows.
bool Evaluation::FillInputs(std::vector<Input>& inputs) {
  Stopwatch stopwatch(runtime_.stats().staging_ns);
  for (Input& input : inputs) {
    const int exponent = ranges_.ExponentOf(input.transfer.value);
    // Programs do not check their inputs for overflow, and may well turn an infinite one into zero.
    if (std::ldexp(input.peak, -exponent) >= kHalfOverflow) return false;
    if (input.exponent == exponent) continue;

    // Never in place: other calls may share a weight's surfaces.
    for (const Window& window : input.transfer.windows) slots_[window.slot] = NewSlot(window.slot);
    const Layout layout = LayoutOf(plan_, input.transfer);
    Stage(input.buffer, layout, exponent,
          LockedStorage(SurfacesOf(input.transfer, slots_), format_, Access::kWrite));
    if (perturbation_ != 0) Perturb(input.transfer);
    input.exponent = exponent;
    if (format_ == Format::kHalf) input.bytes_staged += LayoutBytes(layout, format_);
  }
  return true;
}

void Evaluation::Perturb(const Transfer& input) {
  for (const Window& window : input.windows) {
    const SurfaceLock lock(*slots_[window.slot], Access::kWrite);
    std::mt19937 signs(window.slot);
    for (float& x : std::span(lock.data<float>(), slots_[window.slot]->size_bytes() / sizeof(float))) {
      const float change = signs() & 1 ? perturbation_ : -perturbation_;
      if (x != std::trunc(x)) x += change * x;  // Whole numbers may be masks or indices.
    }
  }
}

void Evaluation::FillScalars(const Phase& phase) {
  if (phase.scalar_slot < 0) return;
  const Slot& slot = plan_.slots[phase.scalar_slot];
  const SurfaceLock lock(*(slots_[phase.scalar_slot] = NewSlot(phase.scalar_slot)), Access::kWrite);
  std::memset(lock.data<void>(), 0, SlotBytes(slot, format_));
  for (size_t i = 0; i < phase.scalars.size(); ++i) {
    std::byte* element = lock.data<std::byte>() + i * ChannelBytes(slot, format_);
    const double value = ranges_.ValueOf(phase.scalars[i]);
    if (format_ == Format::kHalf) {
      *reinterpret_cast<Half*>(element) = ToHalf(std::clamp<double>(value, -kHalfMax, kHalfMax));
    } else {
      *reinterpret_cast<float*>(element) = static_cast<float>(value);
    }
  }
}

void Evaluation::EvaluateOnDevice(const PhaseCall& call) {
  WeightTiles constants;  // By position among the inputs.
  for (size_t i = 0; i < call.phase.inputs.size(); ++i) {
    if (const auto found = baked_.find(call.phase.inputs[i]); found != baked_.end())
      constants[i] = found->second;
  }
  const auto probes = [&](int seed) {
    return call.make_probe_inputs ? call.make_probe_inputs(runtime_, plan_, call, seed) : std::nullopt;
  };
  const Programs::Request request{call.name, call.mil, call.phase.conv_mil, &call.phase != &plan_.phases[0],
                                  probes};
  std::optional<Programs::WithInputs> baked;
  if (!constants.empty() && !(baked = runtime_.programs().Baked(request, constants))) {
    runtime_.AnnounceOnce(
        "baked",
        "the engine can keep no more programs with baked weights loaded; the rest stream theirs in float16");
  }
  const std::shared_ptr<Executable> program =
      baked ? baked->executable : runtime_.programs().Streaming(request);
  std::vector<Surface*> inputs, outputs;
  for (size_t i = 0; i < call.phase.inputs.size(); ++i) {
    if (!baked || std::ranges::binary_search(baked->inputs, i))
      inputs.push_back(slots_[call.phase.inputs[i]].get());
  }
  for (int slot : call.phase.outputs) outputs.push_back(slots_[slot].get());
  Stopwatch stopwatch(runtime_.stats().device_ns);
  ++runtime_.stats().dispatches;
  program->Evaluate(inputs, outputs);
}

void Evaluation::EvaluateInFloat32(const PhaseCall& call) {
  const std::shared_ptr<const Float32Program> program = runtime_.Float32ProgramFor(call.name, call.mil);
  // The interpreter takes bare addresses, so it cannot check sizes as a device does.
  const auto bind = [&](const std::vector<int>& slots, const std::vector<mil::Port>& declared) {
    const auto matches = [&](int slot, const mil::Port& tensor) {
      const Slot& shape = plan_.slots[slot];
      return mil::NumElements(tensor.type.shape) == shape.channels * shape.rows * shape.columns;
    };
    if (!std::ranges::equal(slots, declared, matches)) {
      throw std::invalid_argument("the plan's slots do not match the program's signature");
    }
    std::vector<float*> addresses;
    for (int slot : slots) addresses.push_back(SurfaceLock(*slots_[slot], Access::kWrite).data<float>());
    return addresses;
  };
  const std::vector<float*> inputs = bind(call.phase.inputs, program->signature().inputs);
  program->Evaluate(inputs, bind(call.phase.outputs, program->signature().outputs));
}

void Evaluation::ReadPeaks(const Phase& phase, Peaks& peaks) {
  if (phase.peak_slot < 0) return;
  const SurfaceLock lock(*slots_[phase.peak_slot], Access::kRead);
  const size_t stride = ChannelBytes(plan_.slots[phase.peak_slot], format_) / sizeof(Half);
  for (size_t i = 0; i < phase.checked.size(); ++i) {
    const float peak = ToFloat(lock.data<Half>()[i * stride]);
    peaks.push_back({phase.checked[i], std::isfinite(peak) ? std::abs(peak) : kInfinity});
  }
}

void Evaluation::ReadResults(const PhaseCall& call, Peaks& peaks) {
  Stopwatch stopwatch(runtime_.stats().staging_ns);
  factors_.assign(call.phase.results.size(), 1);
  for (const Transfer& transfer : call.phase.results) {
    const Array* result = call.results.empty() ? nullptr : &call.results[transfer.buffer];
    const Layout layout = LayoutOf(plan_, transfer);
    const LockedStorage storage(SurfacesOf(transfer, slots_), format_, Access::kRead);
    int exponent = ranges_.ExponentOf(transfer.value);
    if (result && result->type == Array::Type::kF16) {
      factors_[transfer.buffer] = std::ldexp(1.0f, std::exchange(exponent, 0));  // Its bits are copied.
    }
    peaks.push_back({transfer.value, ReadBack(storage, layout, exponent, result)});
    if (format_ == Format::kHalf) runtime_.stats().activation_bytes_moved += LayoutBytes(layout, format_);
  }
}

}  // namespace ane
