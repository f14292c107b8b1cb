// Runs a kernel's forward and backward phases: on the device in float16, or on the CPU in float32.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/array.h"
#include "runtime/runtime.h"

namespace ane {

// Converts a weight into pooled surfaces, unless it is resident and has them already.
SharedWeight StageWeight(Runtime& runtime, const Array& weight, const Layout& layout);

struct PhaseCall;
// Makes the inputs on which a new program is compared with the emulator. See probe_inputs.h.
using ProbeInputMaker = std::optional<proof::ProbeInputs> (*)(Runtime&, const Plan&, const PhaseCall&,
                                                              int seed);

// One phase with its buffers, which have passed CheckArray. Each list is indexed by Transfer::buffer.
struct PhaseCall {
  const Phase& phase;
  const std::string& name;
  const std::string& mil;
  std::span<const Array> operands, weights;
  std::span<const CacheHandle> handles;         // One for each weight.
  std::span<const Array> results;               // Empty if nobody wants them.
  const PhaseCall* forward = nullptr;           // Of a backward phase.
  ProbeInputMaker make_probe_inputs = nullptr;  // Without one, probes are noise.
};

enum class Outcome {
  kDone,
  kDeviceHung,        // It has missed a deadline (apple/deadline.h), and the CPU is allowed to take over.
  kNonFinite,         // A weight or an operand is not finite, which a device would not pass on faithfully.
  kOutOfRange,        // No choice of exponents fits float16.
  kFloat32Requested,  // The options ask for float32.
  kForwardMended,     // A backward call follows its forward call into float32.
};

// The slots and ranges of one forward phase, and then of its backward phase.
class Evaluation {
 public:
  // In Format::kFloat32 the results must be float32, and each input element can be moved up or down by the
  // relative amount `perturbation`. The directions are the same each time, and its sign reverses them.
  Evaluation(Runtime& runtime, const Plan& plan, Format format, float perturbation = 0);
  Evaluation(Runtime& runtime, const Residuals& residuals);

  // In Format::kFloat32 the outcome is always kDone. After any other, the results hold nothing of use.
  Outcome Run(const PhaseCall& call);
  // A packed weight is widened to float16 for one call only, to save memory.
  void ReleaseWidenedWeights(const PhaseCall& forward);
  // Stages those of them again that the phase reads.
  void RestoreWeights(const PhaseCall& forward, const Phase& phase);
  // After a Run on the device: evaluates another program on the same inputs, into new slots and
  // `call.results`.
  void Replay(const PhaseCall& call, Executable& program);

  const Ranges& ranges() const { return ranges_; }
  const std::vector<SharedSurface>& slots() const { return slots_; }
  const WeightTiles& baked() const { return baked_; }
  // What each of the last phase's results must be multiplied by.
  const std::vector<float>& factors() const { return factors_; }

 private:
  // An operand or a weight.
  struct Input {
    const Transfer& transfer;
    const Array& buffer;
    Counter& bytes_staged;
    double peak;
    std::optional<int> exponent;  // At which its slots now hold it.
  };
  using Peaks = std::vector<Ranges::Peak>;

  bool Observe(const PhaseCall& call, std::vector<Input>& inputs);
  void Bind(Input& input, const SharedWeight& staged);
  SharedSurface NewSlot(int slot, SurfacePool& pool);
  SharedSurface NewSlot(int slot) { return NewSlot(slot, runtime_.pool()); }
  bool FillInputs(std::vector<Input>& inputs);
  void Perturb(const Transfer& input);
  void FillScalars(const Phase& phase);
  void EvaluateOnDevice(const PhaseCall& call);
  void EvaluateInFloat32(const PhaseCall& call);
  void ReadPeaks(const Phase& phase, Peaks& peaks);
  void ReadResults(const PhaseCall& call, Peaks& peaks);

  Runtime& runtime_;
  const Plan& plan_;
  const Format format_;
  const float perturbation_ = 0;
  Ranges ranges_;
  std::vector<SharedSurface> slots_;
  WeightTiles baked_;  // The slots that programs are to hold as constants.
  std::vector<float> factors_;
};

}  // namespace ane
