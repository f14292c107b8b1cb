// A device on which a program must prove itself before it is trusted. docs/proof.md describes the steps.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device/device.h"
#include "proof/candidate.h"
#include "proof/form.h"
#include "proof/lessons.h"
#include "proof/loader.h"
#include "proof/probe.h"
#include "proof/settings.h"
#include "proof/verdicts.h"

namespace ane::proof {

// Every program passes the checker before `inner` sees it. If `inner` is the Neural Engine, it must also
// agree with the emulator.
class Ladder final : public Device {
 public:
  struct Host {
    bool may_fall_back;  // Whether the CPU may run what the device cannot.
    Reporter reporter;
    SurfaceSource temporaries;
    std::function<std::unique_ptr<Device>(const std::string& chip)> open_emulator;
  };

  Ladder(std::unique_ptr<Device> inner, Settings settings, Host host);

  std::string name() const override { return inner_->name(); }
  std::string chip() const override { return inner_->chip(); }
  std::string os_build() const override { return inner_->os_build(); }
  std::vector<std::string> routes() const override { return inner_->routes(); }
  std::unique_ptr<Surface> NewSurface(size_t size_bytes) override { return inner_->NewSurface(size_bytes); }

  // These choose the route themselves. Their errors name the program, its shapes, the system and a copy of
  // its text.
  std::unique_ptr<Executable> Load(const ProgramSource& source) override { return Load(source, nullptr); }
  std::unique_ptr<Executable> Load(const ProgramSource& source, ProbeMaker maker);

 private:
  class Trusted;

  std::unique_ptr<Executable> Choose(Candidate& candidate, bool& on_cpu);
  std::string Identify(const std::string& name, const mil::Code& code);
  Device& Emulator();

  const std::unique_ptr<Device> inner_;
  const bool is_engine_;
  const Settings settings_;
  const Host host_;
  Loader loader_;
  Verdicts verdicts_;
  const Rig rig_;

  std::mutex mutex_;  // One program climbs at a time. Guards the rest.
  std::unique_ptr<Device> emulator_;
  Lessons lessons_;
};

}  // namespace ane::proof
