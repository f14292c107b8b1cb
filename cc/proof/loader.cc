#include "proof/loader.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "proof/helper.h"

namespace ane::proof {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = DeviceError::Kind;
using Step = DeviceError::Step;

constexpr int kMaxPassingFailures = 2;

}  // namespace

class Loader::Program final : public Executable {
 public:
  Program(Loader& loader, ProgramSource source) : source(std::move(source)), loader_(loader) {}
  ~Program() override { loader_.Unload(*this); }

  // Programs are pure, so a second try is safe. It loads afresh, since the system may have lost the program.
  void Evaluate(std::span<Surface* const> inputs, std::span<Surface* const> outputs) override {
    std::string failure;
    try {
      return loader_.Acquire(*this)->Evaluate(inputs, outputs);
    } catch (const DeviceError& error) {
      if (error.step != Step::kEvaluate) throw;
      failure = error.what();
    }
    loader_.Unload(*this);
    loader_.Acquire(*this)->Evaluate(inputs, outputs);
    loader_.reporter_.announce_once("evaluation",
                                    "an evaluation succeeded only at the second try: " + failure);
  }

  const ProgramSource source;

 private:
  Loader& loader_;
};

std::unique_ptr<Executable> Loader::Load(ProgramSource source) {
  auto program = std::make_unique<Program>(*this, std::move(source));
  Acquire(*program);
  return program;
}

std::shared_ptr<Executable> Loader::Find(const Program& program) {
  std::lock_guard lock(residents_mutex_);
  const auto found = std::ranges::find(residents_, &program, &Resident::program);
  if (found == residents_.end()) return nullptr;
  residents_.splice(residents_.end(), residents_, found);
  return found->executable;
}

std::shared_ptr<Executable> Loader::Acquire(const Program& program) {
  if (auto executable = Find(program)) return executable;
  std::lock_guard loading(load_mutex_);
  if (auto executable = Find(program)) return executable;
  TrimTo([](size_t) { return kMaxLoaded - 1; });
  const std::shared_ptr<Executable> executable = LoadPatiently(program.source);
  ++reporter_.compiles;
  std::lock_guard lock(residents_mutex_);
  residents_.push_back({&program, executable});
  return executable;
}

void Loader::Unload(const Program& program) {
  std::lock_guard lock(residents_mutex_);
  residents_.remove_if([&](const Resident& resident) { return resident.program == &program; });
}

bool Loader::TrimTo(size_t (*keep)(size_t loaded)) {
  std::lock_guard lock(residents_mutex_);
  const size_t before = residents_.size();
  const auto has_weights = [](const Resident& resident) { return !resident.program->source.weights.empty(); };
  const auto unload = [&](bool spare_weights) {
    for (auto at = residents_.begin(); at != residents_.end() && residents_.size() > keep(before);) {
      const bool stays = at->executable.use_count() > 1 || (spare_weights && has_weights(*at));
      at = stays ? std::next(at) : residents_.erase(at);
    }
  };
  if (std::cmp_less_equal(std::ranges::count_if(residents_, has_weights), kMaxWithWeights)) unload(true);
  unload(false);
  return residents_.size() < before;
}

std::unique_ptr<Executable> Loader::LoadPatiently(const ProgramSource& source) {
  for (int passing_failures = 0;;) {
    if (Clock::now() < quiet_until_) {
      reporter_.announce_once("back-off",
                              "a compile failed; the system's compiler gets a rest after each such failure");
      std::this_thread::sleep_until(quiet_until_);
    }
    const bool capped = capped_routes_.contains(source.route);
    try {
      return capped ? LoadThroughHelper(source) : device_.Load(source);
    } catch (const DeviceError& error) {
      if (error.kind == Kind::kTooManyCompiles) {
        if (capped) throw;
        capped_routes_.insert(source.route);
        reporter_.announce_once(
            "compile cap", "the system allows this process no more compiles; helper processes take over");
      } else if (error.kind == Kind::kTooManyPrograms) {
        // The cap is shared with other processes, so it is no guide to later loads.
        if (!TrimTo([](size_t loaded) { return loaded / 2; })) throw;
        reporter_.announce_once(
            "load cap",
            "the device holds no more programs; older ones are unloaded, and load again when needed");
      } else {
        if (error.step == Step::kCompile || error.kind == Kind::kPassing) {
          const std::chrono::duration<double> rest(settings_.backoff_seconds);
          quiet_until_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(rest);
        }
        if (error.kind == Kind::kLasting || ++passing_failures == kMaxPassingFailures) throw;
      }
    }
  }
}

std::unique_ptr<Executable> Loader::LoadThroughHelper(const ProgramSource& source) {
  std::string outcome = "a helper process compiled it, but the system does not share the result";
  try {
    CompileInHelper(settings_.compile_helper, device_.routes().at(source.route), source);
  } catch (const DeviceError& error) {
    if (error.kind == Kind::kLasting) throw;
    outcome = error.what();  // The system's cache may have the program all the same.
  }
  try {
    return device_.Load(source);
  } catch (const DeviceError& error) {
    if (error.kind != Kind::kTooManyCompiles) throw;
    throw DeviceError(Step::kCompile,
                      std::string(error.what()) + "; " + outcome + "; " + std::string(kRestartAdvice),
                      Kind::kTooManyCompiles);
  }
}

}  // namespace ane::proof
