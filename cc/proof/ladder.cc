#include "proof/ladder.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>
#include <utility>

#include "mil/check.h"
#include "mil/printer.h"
#include "mil/types.h"
#include "proof/foreign.h"

namespace ane::proof {
namespace {

using Kind = DeviceError::Kind;
using Step = DeviceError::Step;
using mil::Dialect;

// It has none of the hazards that the checker looks for, so it runs even a program that breaks their rules.
constexpr char kReferenceChip[] = "m5";

struct Rung {
  const char* name;  // Verdicts hold these.
  bool is_packed;
  int pieces;
  Dialect dialect;
};

constexpr Rung kRungs[] = {
    {"separate inputs", false, 1, Dialect::k1_3},
    {"one packed input", true, 1, Dialect::k1_3},
    {"the 1.0 dialect", false, 1, Dialect::k1_0},
    {"one packed input in the 1.0 dialect", true, 1, Dialect::k1_0},
    {"large pieces", false, 2, Dialect::k1_3},
    {"small pieces", false, 8, Dialect::k1_3},
};

std::string ShapesOf(const std::vector<mil::Port>& ports) {
  constexpr size_t kMaxShown = 12;
  std::string text;
  for (size_t i = 0; i < std::min(ports.size(), kMaxShown); ++i)
    text += (i ? " " : "") + mil::ToString(ports[i].type.shape);
  return ports.size() > kMaxShown ? text + " and " + std::to_string(ports.size() - kMaxShown) + " more"
                                  : text;
}

bool ReadsBlobs(const mil::Program& program) {
  for (const mil::Operation& operation : program.operations) {
    for (const auto& [name, literal] : operation.attributes) {
      if (std::holds_alternative<mil::BlobRef>(literal.data)) return true;
    }
  }
  return false;
}

// A program that any working system runs. Its names are new, so that no cache stands in for the compiler.
ProgramSource Canary() {
  mil::Builder builder;
  const std::string name = "canary_" + std::to_string(std::random_device()());
  const mil::ValueId x = builder.Input(name, {mil::DType::kFp16, {1, 32, 1, 32}});
  builder.Output(name + "_out", builder.Op("mul", {{"x", {x}}, {"y", {x}}}));
  return {"a test of the device", mil::Code(builder.program()), ""};
}

}  // namespace

// A program on its way up.
class Ladder::Candidate {
 public:
  // Throws a mil::Error if it is malformed, which no form can cure.
  Candidate(Ladder& ladder, const ProgramSource& source, ProbeMaker maker)
      : source(source),
        ladder_(ladder),
        program_(source.code.program()),
        signature_(SignatureOf(program_)),
        maker_(std::move(maker)) {
    try {
      mil::Verify(program_);
    } catch (const mil::Error&) {
      mil::Check(program_, ChipNamed(ladder.chip()));  // It may know the rule behind the refusal.
      throw;
    }
    if (ladder.is_engine_) made_up_weights_ = MadeUpWeights(program_, source.weights);
  }

  // These throw a mil::Error if the checker objects, and a DeviceError if the device does.

  std::unique_ptr<Executable> Load(const Rung& rung, size_t route) {
    return Load(rung, route, source.weights);
  }

  // Clears `is_conclusive` if the proof is not worth remembering.
  std::unique_ptr<Executable> Prove(const Rung& rung, size_t route, bool& is_conclusive) {
    std::unique_ptr<Executable> executable = Load(rung, route, made_up_weights_);
    if (!prover_) {
      prover_.emplace(signature_, ladder_.Emulator(),
                      ProgramSource{source.name, source.code, made_up_weights_}, maker_,
                      ladder_.host_.reporter);
    }
    const Prover::Finding finding = prover_->Test(*executable, *ladder_.inner_);
    if (finding.disagreement) throw DeviceError(Step::kEvaluate, "on probe inputs, " + *finding.disagreement);
    is_conclusive = finding.is_conclusive;
    if (made_up_weights_ == source.weights) return executable;
    executable.reset();
    try {
      return Load(rung, route);
    } catch (const DeviceError& error) {
      // That would be a verdict on the weights.
      throw DeviceError(error.step, error.what(), error.kind == Kind::kLasting ? Kind::kPassing : error.kind);
    }
  }

  const ProgramSource& source;

 private:
  void Check(const mil::Program& program, const Chip& chip) const {
    source.is_foreign ? mil::CheckForeign(program, chip, !ladder_.is_engine_) : mil::Check(program, chip);
  }

  std::unique_ptr<Executable> Load(const Rung& rung, size_t route, const std::string& weights) {
    const Chip& chip = ChipNamed(ladder_.chip());
    if (&rung == kRungs) {
      Check(program_, chip);
      return ladder_.loader_.Load({source.name, source.code, weights, route, source.is_backward});
    }
    Form form = rung.is_packed    ? Packed(program_, chip)
                : rung.pieces > 1 ? Split(program_, rung.pieces)
                                  : Whole(program_);
    std::vector<mil::Code> pieces;
    for (const auto& step : form.steps) {
      if (const auto* run = std::get_if<Form::Run>(&step)) {
        Check(pieces.emplace_back(run->program, rung.dialect).program(), chip);
      }
    }
    std::vector<std::unique_ptr<Executable>> programs;
    for (const mil::Code& piece : pieces) {
      const std::string blobs = ReadsBlobs(piece.program()) ? weights : "";
      programs.push_back(ladder_.loader_.Load({source.name, piece, blobs, route, source.is_backward}));
    }
    return Assemble(std::move(form), std::move(programs), ladder_.host_.temporaries);
  }

  Ladder& ladder_;
  const mil::Program& program_;
  const mil::Signature signature_;
  const ProbeMaker maker_;
  std::string made_up_weights_;
  std::optional<Prover> prover_;
};

// What callers hold.
class Ladder::Trusted final : public Executable {
 public:
  Trusted(Ladder& ladder, const ProgramSource& source, std::unique_ptr<Executable> inner, bool on_cpu)
      : ladder_(ladder), name_(source.name), code_(source.code), inner_(std::move(inner)), on_cpu_(on_cpu) {}

  void Evaluate(std::span<Surface* const> inputs, std::span<Surface* const> outputs) override {
    if (on_cpu_) ++ladder_.host_.reporter.fallbacks;
    try {
      inner_->Evaluate(inputs, outputs);
    } catch (const DeviceError& error) {
      throw DeviceError(error.step, ladder_.Identify(name_, code_) + ": " + error.what(), error.kind);
    }
  }

 private:
  Ladder& ladder_;
  const std::string name_;
  const mil::Code code_;
  const std::unique_ptr<Executable> inner_;
  const bool on_cpu_;
};

// How a program fared on one route.
struct Ladder::Climb {
  std::unique_ptr<Executable> executable;
  Verdict verdict;
  bool is_news = true;  // The verdict is not remembered yet, and nothing in it may pass with time.
};

Ladder::Ladder(std::unique_ptr<Device> inner, Settings settings, Host host)
    : inner_(std::move(inner)),
      is_engine_(inner_->name() == "ane"),
      settings_(is_engine_ ? std::move(settings) : Settings{settings.cache_dir, 0, {}}),
      host_(std::move(host)),
      loader_(*inner_, settings_, host_.reporter),
      verdicts_(settings_.cache_dir, "chip " + inner_->chip() + ", " + inner_->os_build(), host_.reporter) {}

Device& Ladder::Emulator() {
  if (!emulator_) emulator_ = host_.open_emulator(kReferenceChip);
  return *emulator_;
}

std::string Ladder::Identify(const std::string& name, const mil::Code& code) {
  std::string text = "kernel " + name + " (";
  try {
    const mil::Signature signature = SignatureOf(code.program());
    text += "inputs " + ShapesOf(signature.inputs) + "; outputs " + ShapesOf(signature.outputs) + "; ";
  } catch (const mil::Error&) {
    // The message is then about the text.
  }
  return text + "chip " + chip() + ", " + (is_engine_ ? os_build() : this->name()) + "; " +
         verdicts_.SaveProgram(code.text()) + ")";
}

Ladder::Climb Ladder::ClimbRoute(Candidate& candidate, size_t route) {
  const std::optional<Verdict> known =
      is_engine_ ? verdicts_.Find(routes()[route], candidate.source.code.text()) : std::nullopt;
  if (known && known->form.empty()) return {nullptr, *known, false};
  // A form that proved itself goes first, and without probes. If it no longer loads, the others follow.
  std::vector<const Rung*> order;
  for (const Rung& rung : kRungs) order.push_back(&rung);
  const auto is_known = [&](const Rung* rung) { return known && known->form == rung->name; };
  std::ranges::stable_partition(order, is_known);

  Climb climb;
  bool is_healthy = false;
  std::string last_reason;
  const auto note = [&](const Rung& rung, const std::string& reason) {
    climb.verdict.reasons +=
        "\n  " + std::string(rung.name) + ": " + (reason == last_reason ? "the same" : reason) + ".";
    last_reason = reason;
  };
  for (const Rung* rung : order) {
    bool may_pass = false;
    try {
      if (!is_engine_ || is_known(rung)) {
        climb.executable = candidate.Load(*rung, route);
        climb.is_news = false;
        if (known) climb.verdict = *known;
      } else {
        bool is_conclusive = true;
        climb.executable = candidate.Prove(*rung, route, is_conclusive);
        climb.is_news &= is_conclusive;
      }
      climb.verdict.form = rung->name;
      break;
    } catch (const mil::Error& error) {
      note(*rung, error.what());
    } catch (const DeviceError& error) {
      if (error.step == Step::kAllocate || error.kind == Kind::kTooManyCompiles) throw;
      note(*rung, error.what());
      may_pass = error.kind != Kind::kLasting;
      if (is_known(rung) || may_pass) climb.is_news = false;
    }
    // An error that nobody has reported counts as passing, and may yet be the form's fault.
    if (may_pass && !std::exchange(is_healthy, true) && !IsHealthy(route)) break;
  }
  return climb;
}

bool Ladder::IsHealthy(size_t route) {
  const ProgramSource source = Canary();
  Candidate canary(*this, source, nullptr);
  for (const Rung& rung : kRungs) {
    if (rung.is_packed || rung.pieces > 1) continue;
    try {
      bool is_conclusive;
      canary.Prove(rung, route, is_conclusive);
      ailing_routes_.erase(route);
      return true;
    } catch (const DeviceError&) {
      // The program's own failures say more than this one.
    }
  }
  ailing_routes_.insert(route);
  return false;
}

std::unique_ptr<Executable> Ladder::Choose(Candidate& candidate, bool& on_cpu) {
  const ProgramSource& source = candidate.source;
  const std::vector<std::string> names = routes();
  std::vector<size_t> order(names.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](size_t route) { return !ailing_routes_.contains(route); });

  std::string reasons;
  // A system that refuses everything may be having a bad moment, which must not count against a program.
  std::vector<std::pair<size_t, Verdict>> doubtful;
  for (size_t route : order) {
    Climb climb = ClimbRoute(candidate, route);
    if (climb.executable) {
      if (climb.is_news) verdicts_.Keep(names[route], source.code.text(), climb.verdict);
      for (const auto& [other, verdict] : doubtful) verdicts_.Keep(names[other], source.code.text(), verdict);
      if (route != 0 || climb.verdict.form != kRungs[0].name) {
        const std::string how = climb.verdict.form + ", on the " + names[route] + " route";
        host_.reporter.announce_once(how, "kernel " + source.name + ", and perhaps others, will use " + how +
                                              ", which may be slower." + reasons + climb.verdict.reasons);
      }
      return std::move(climb.executable);
    }
    reasons += "\nOn the " + names[route] + " route:" + climb.verdict.reasons;
    if (!is_engine_ || !climb.is_news) continue;
    if (IsHealthy(route)) {
      verdicts_.Keep(names[route], source.code.text(), climb.verdict);
    } else {
      doubtful.emplace_back(route, climb.verdict);
    }
  }
  if (!host_.may_fall_back) {
    throw DeviceError(
        Step::kCompile,
        "no form of it works on the device, and JAX_ANE_DEVICE=ane forbids running it on the CPU; set "
        "JAX_ANE_DEVICE=auto to allow that." +
            reasons);
  }
  std::unique_ptr<Executable> executable = Emulator().Load({source.name, source.code, source.weights});
  host_.reporter.announce_once(
      "cpu " + source.name,
      "warning: " + Identify(source.name, source.code) +
          " does not work on the device in any form; it runs on the CPU and counts in stats().fallbacks." +
          reasons);
  on_cpu = true;
  return executable;
}

std::unique_ptr<Executable> Ladder::Load(const ProgramSource& source, ProbeMaker maker) {
  std::lock_guard lock(mutex_);
  try {
    if (source.is_foreign) {
      if (auto unproved = LoadIfUnprovable(source, *inner_, loader_, host_.reporter))
        return std::make_unique<Trusted>(*this, source, std::move(unproved), false);
    }
    Candidate candidate(*this, source, std::move(maker));
    bool on_cpu = false;
    std::unique_ptr<Executable> executable = Choose(candidate, on_cpu);
    return std::make_unique<Trusted>(*this, source, std::move(executable), on_cpu);
  } catch (const mil::Error& error) {
    throw DeviceError(Step::kCompile,
                      "cannot compile " + Identify(source.name, source.code) + ": " + error.what());
  } catch (const DeviceError& error) {
    throw DeviceError(error.step, Identify(source.name, source.code) + ": " + error.what(), error.kind);
  }
}

}  // namespace ane::proof
