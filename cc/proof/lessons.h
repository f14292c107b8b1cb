// What a system cannot run, found out with tiny programs and kept for all programs after.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "proof/candidate.h"
#include "proof/features.h"
#include "proof/verdicts.h"

namespace ane::proof {

// Not thread-safe.
class Lessons {
 public:
  // `system` names the chip and the OS build.
  Lessons(const Rig& rig, const std::string& cache_dir, const std::string& system)
      : rig_(rig), kept_(cache_dir, "lessons", system, rig.reporter) {}

  // The features that fail on the route. Those that other processes have found count too.
  Style Known(size_t route);
  // A failure that may pass counts for this process only.
  void Learn(const Feature& feature, size_t route, const DeviceError& failure);
  // Tells the user of a feature, once, if it is known to fail.
  void Announce(const Feature& feature, size_t route);

  // Runs the feature's witness for this program, and learns from its failure. Returns whether it did.
  bool Blames(const Feature& feature, const mil::Program& program, size_t route);

  // Whether a trivial program works, if need be in the older dialect. If not, failures teach nothing.
  bool IsHealthy(size_t route);
  bool WasAiling(size_t route) const { return ailing_routes_.contains(route); }

 private:
  std::optional<DeviceError> FailureOf(const mil::Program& witness, const Style& style, size_t route);

  const Rig& rig_;
  Verdicts kept_;  // By the feature's name.
  std::set<size_t> ailing_routes_;
};

// Whether the error is about the process or the machine, so that no other form would fare better.
bool IsBeyondForms(const DeviceError& error);

}  // namespace ane::proof
