#include "proof/ladder.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "proof/climb.h"
#include "proof/foreign.h"

namespace ane::proof {
namespace {

using Step = DeviceError::Step;

// It has none of the hazards that the checker looks for, so it runs even a program that breaks their rules.
constexpr char kReferenceChip[] = "m5";

std::string SystemOf(const Device& device) { return "chip " + device.chip() + ", " + device.os_build(); }

std::string ShapesOf(const std::vector<mil::Port>& ports) {
  constexpr size_t kMaxShown = 12;
  std::string text;
  for (size_t i = 0; i < std::min(ports.size(), kMaxShown); ++i)
    text += (i ? " " : "") + mil::ToString(ports[i].type.shape);
  return ports.size() > kMaxShown ? text + " and " + std::to_string(ports.size() - kMaxShown) + " more"
                                  : text;
}

}  // namespace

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

Ladder::Ladder(std::unique_ptr<Device> inner, Settings settings, Host host)
    : inner_(std::move(inner)),
      is_engine_(inner_->name() == "ane"),
      settings_(is_engine_ ? std::move(settings) : Settings{settings.cache_dir, 0, {}}),
      host_(std::move(host)),
      loader_(*inner_, settings_, host_.reporter),
      verdicts_(settings_.cache_dir, "verdicts", SystemOf(*inner_), host_.reporter),
      rig_{*inner_,
           ChipNamed(inner_->chip()),
           is_engine_,
           loader_,
           host_.reporter,
           host_.temporaries,
           [this]() -> Device& { return Emulator(); }},
      lessons_(rig_, settings_.cache_dir, SystemOf(*inner_)) {}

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

std::unique_ptr<Executable> Ladder::Choose(Candidate& candidate, bool& on_cpu) {
  const ProgramSource& source = candidate.source;
  const std::vector<std::string> names = routes();
  std::vector<size_t> order(names.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](size_t route) { return !lessons_.WasAiling(route); });

  std::string reasons;
  // A system that refuses everything may be having a bad moment, which must not count against a program.
  std::vector<std::pair<size_t, Verdict>> doubtful;
  for (size_t route : order) {
    Climb climb(rig_, lessons_, candidate, route,
                is_engine_ ? verdicts_.Find(names[route], source.code.text()) : std::nullopt);
    if (climb.executable) {
      if (climb.is_news) verdicts_.Keep(names[route], source.code.text(), climb.verdict);
      for (const auto& [other, verdict] : doubtful) verdicts_.Keep(names[other], source.code.text(), verdict);
      for (const Feature* feature : climb.style) lessons_.Announce(*feature, route);
      if (route != 0 || !climb.style.empty()) {
        const std::string how = climb.verdict.form + ", on the " + names[route] + " route";
        host_.reporter.announce_once(how, "kernel " + source.name + ", and perhaps others, will use " + how +
                                              ", which may be slower." + reasons + climb.verdict.reasons);
      }
      return std::move(climb.executable);
    }
    reasons += "\nOn the " + names[route] + " route:" + climb.verdict.reasons;
    if (!is_engine_ || !climb.is_news) continue;
    if (!climb.is_ailing && lessons_.IsHealthy(route)) {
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
    Candidate candidate(rig_, source, std::move(maker));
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
