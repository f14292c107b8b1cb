#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "device/device.h"
#include "proof/features.h"
#include "proof/loader.h"
#include "proof/probe.h"
#include "proof/settings.h"

namespace ane::proof {

// What programs are tried on.
struct Rig {
  Device& device;
  const Chip& chip;
  bool is_engine;  // Only there must a program agree with the emulator.
  Loader& loader;
  const Reporter& reporter;
  SurfaceSource temporaries;
  std::function<Device&()> emulator;
};

// A program on its way up.
class Candidate {
 public:
  // Throws a mil::Error if it is malformed, which no form can cure.
  Candidate(const Rig& rig, const ProgramSource& source, ProbeMaker maker);

  // These throw a mil::Error if the checker objects, and a DeviceError if the device does.

  Draft In(const Style& style) const { return Restyle(source.code, style, rig_.chip); }
  std::unique_ptr<Executable> Load(const Draft& draft, size_t route) {
    return Load(draft, route, source.weights);
  }
  // Clears `is_conclusive` if the proof is not worth remembering.
  std::unique_ptr<Executable> Prove(const Draft& draft, size_t route, bool& is_conclusive);

  const ProgramSource& source;

 private:
  void Check(const mil::Program& program) const;
  std::unique_ptr<Executable> Load(const Draft& draft, size_t route, const std::string& weights);

  const Rig& rig_;
  const mil::Signature signature_;
  const ProbeMaker maker_;
  std::string made_up_weights_;
  std::optional<Prover> prover_;
};

}  // namespace ane::proof
