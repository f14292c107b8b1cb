// Compares what a device computes with what the emulator does, on made-up inputs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/half.h"
#include "device/device.h"
#include "mil/ir.h"
#include "proof/expectation.h"
#include "proof/settings.h"

namespace ane::proof {

struct ProbeInputs {
  Surfaces surfaces;  // Of any device, in binding order.
  // An output whose elements have nothing to do with each other, so that small ones count as much as large.
  std::optional<size_t> peak_output;
};

// Whoever knows what a program's inputs mean can make better ones than noise. May decline.
using ProbeMaker = std::function<std::optional<ProbeInputs>(int seed)>;

// Seeded values: bell-shaped around `mean`, and never further from it than three deviations.
void FillRandom(std::span<Half> values, uint64_t seed, float mean, float deviation);

// The blob file with made-up values, so that no verdict depends on somebody's weights.
std::string MadeUpWeights(const mil::Program& program, std::string weights);

// Tests forms of one program. It makes each probe once, when it is first needed. docs/proof.md has the rules.
class Prover {
 public:
  // `emulator` has the fast arithmetic.
  Prover(const mil::Signature& signature, Device& emulator, const ProgramSource& source, ProbeMaker maker,
         const Reporter& reporter);

  struct Finding {
    std::optional<std::string> disagreement;
    bool is_conclusive = true;  // False if too few probes could have told this program from a wrong one.
  };
  // `candidate` takes the surfaces of `device`. Its errors pass through.
  Finding Test(Executable& candidate, Device& device);

 private:
  struct Probe {
    Surfaces inputs;
    std::optional<size_t> peak_output;
    bool may_give_nan = false;  // From the root of a negative number, on some engines.
    // What each arithmetic gives. The others are worked out only if the first is not met.
    std::optional<Expectation> fast, exact, calibrated;

    bool Excuses(const Judgement& judgement) const;
  };

  Probe& ProbeFor(int seed);
  Surfaces RandomInputs(int seed);
  Surfaces Run(Executable& program, Device& device, const Surfaces& inputs, int jitter = 0) const;
  Expectation Expect(Executable& reference, const Probe& probe) const;
  Judgement Judge(Probe& probe, const Surfaces& found);

  const mil::Signature& signature_;
  Device& emulator_;
  const ProgramSource source_;
  const std::unique_ptr<Executable> fast_reference_;
  std::unique_ptr<Device> exact_emulator_;
  std::unique_ptr<Executable> exact_reference_;
  const ProbeMaker maker_;
  const Reporter& reporter_;
  std::map<int, Probe> probes_;
};

}  // namespace ane::proof
