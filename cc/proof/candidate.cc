#include "proof/candidate.h"

#include <utility>
#include <vector>

#include "mil/check.h"
#include "mil/types.h"

namespace ane::proof {
namespace {

using Kind = DeviceError::Kind;
using Step = DeviceError::Step;

bool ReadsBlobs(const mil::Program& program) {
  for (const mil::Operation& operation : program.operations) {
    for (const auto& [name, literal] : operation.attributes) {
      if (std::holds_alternative<mil::BlobRef>(literal.data)) return true;
    }
  }
  return false;
}

}  // namespace

Candidate::Candidate(const Rig& rig, const ProgramSource& source, ProbeMaker maker)
    : source(source), rig_(rig), signature_(SignatureOf(source.code.program())), maker_(std::move(maker)) {
  const mil::Program& program = source.code.program();
  try {
    mil::Verify(program);
  } catch (const mil::Error&) {
    mil::Check(program, rig.chip);  // It may know the rule behind the refusal.
    throw;
  }
  if (rig.is_engine) made_up_weights_ = MadeUpWeights(program, source.weights);
}

std::unique_ptr<Executable> Candidate::Prove(const Draft& draft, size_t route, bool& is_conclusive) {
  std::unique_ptr<Executable> executable = Load(draft, route, made_up_weights_);
  if (!prover_) {
    prover_.emplace(signature_, rig_.emulator(), ProgramSource{source.name, source.code, made_up_weights_},
                    maker_, rig_.reporter);
  }
  const Prover::Finding finding = prover_->Test(*executable, rig_.device);
  if (finding.disagreement) throw DeviceError(Step::kEvaluate, "on probe inputs, " + *finding.disagreement);
  is_conclusive = finding.is_conclusive;
  if (made_up_weights_ == source.weights) return executable;
  executable.reset();
  try {
    return Load(draft, route);
  } catch (const DeviceError& error) {
    // That would be a verdict on the weights.
    throw DeviceError(error.step, error.what(), error.kind == Kind::kLasting ? Kind::kPassing : error.kind);
  }
}

void Candidate::Check(const mil::Program& program) const {
  source.is_foreign ? mil::CheckForeign(program, rig_.chip, !rig_.is_engine) : mil::Check(program, rig_.chip);
}

std::unique_ptr<Executable> Candidate::Load(const Draft& draft, size_t route, const std::string& weights) {
  if (draft.style.empty()) {
    Check(source.code.program());
    return rig_.loader.Load({source.name, source.code, weights, route, source.is_backward});
  }
  std::vector<mil::Code> pieces;
  for (const auto& step : draft.form.steps) {
    if (const auto* run = std::get_if<Form::Run>(&step)) Check(pieces.emplace_back(run->code).program());
  }
  std::vector<std::unique_ptr<Executable>> programs;
  for (const mil::Code& piece : pieces) {
    const std::string blobs = ReadsBlobs(piece.program()) ? weights : "";
    programs.push_back(rig_.loader.Load({source.name, piece, blobs, route, source.is_backward}));
  }
  return Assemble(draft.form, std::move(programs), rig_.temporaries);
}

}  // namespace ane::proof
