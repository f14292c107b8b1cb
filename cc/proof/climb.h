// One program's search for a form that works on one route.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "proof/candidate.h"
#include "proof/lessons.h"
#include "proof/verdicts.h"

namespace ane::proof {

class Climb {
 public:
  // Climbs. Only errors that IsBeyondForms pass through.
  Climb(const Rig& rig, Lessons& lessons, Candidate& candidate, size_t route,
        const std::optional<Verdict>& known);

  std::unique_ptr<Executable> executable;  // Null if no form works.
  Style style;                             // Of that.
  Verdict verdict;
  bool is_news = true;     // The verdict is not remembered yet, and nothing in it may pass with time.
  bool is_ailing = false;  // Even a trivial program failed.

 private:
  // These return whether the climb is over, with or without an executable.
  bool TrySuspects();
  bool TryAndLearn(const Style& extra);
  bool Try(const Style& wanted, bool is_proved = false);

  // Tests the features that are new to this climb. Returns whether one of them fails.
  bool Investigate(const Style& extra);
  Style StartingWith(Style extra);
  void Note(const Style& tried, const std::string& reason);

  const Rig& rig_;
  Lessons& lessons_;
  Candidate& candidate_;
  const size_t route_;

  std::set<Style> tried_;
  Style tested_;
  std::optional<DeviceError> failure_;  // Of the last form, unless it never reached the device.
  std::string last_reason_;
  bool is_hopeless_ = false;
};

}  // namespace ane::proof
