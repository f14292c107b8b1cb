#include "proof/climb.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace ane::proof {

Climb::Climb(const Rig& rig, Lessons& lessons, Candidate& candidate, size_t route,
             const std::optional<Verdict>& known)
    : rig_(rig), lessons_(lessons), candidate_(candidate), route_(route) {
  // A form that proved itself goes first, and without probes. If it no longer loads, the others follow.
  const std::optional<Style> proved = known ? StyleNamed(known->form) : std::nullopt;
  if (proved || (known && known->form.empty())) {
    is_news = false;
    if (!proved || Try(*proved, /*is_proved=*/true)) {
      verdict = *known;
      return;
    }
  }
  if (TryAndLearn({}) || TrySuspects()) return;
  // A remedy may not suit a program that never needed it.
  if (!failure_ && Try({})) return;
  for (const char* last_resort : {"one packed input", "large pieces", "small pieces"}) {
    if (TryAndLearn(StyleOf({last_resort}))) return;
  }
}

// Without one more at a time. The last is the one that made the difference.
bool Climb::TrySuspects() {
  Style suspects;
  for (const Feature& feature : Features()) {
    if (!failure_ || feature.suspected_at != failure_->step) continue;
    const DeviceError failure = *failure_;
    const Style known = lessons_.Known(route_);
    suspects.insert(&feature);
    if (TryAndLearn(suspects)) {
      const bool made_the_difference =
          executable && style.contains(&feature) && lessons_.Known(route_) == known;
      if (made_the_difference) lessons_.Learn(feature, route_, failure);
      return true;
    }
    if (failure_) continue;
    suspects.erase(&feature);  // Its remedy does not suit the program.
    failure_ = failure;
  }
  return false;
}

bool Climb::TryAndLearn(const Style& extra) {
  while (!Try(StartingWith(extra))) {
    if (!rig_.is_engine || !failure_) return false;
    const bool has_learned = Investigate(extra);
    if (is_ailing || is_hopeless_) return true;
    if (!has_learned) return false;
  }
  return true;
}

bool Climb::Try(const Style& wanted, bool is_proved) {
  Style tried = wanted;
  try {
    const Draft draft = candidate_.In(wanted);
    if (!tried_.insert(tried = draft.style).second) return false;
    if (failure_ && rig_.is_engine) {
      const std::string news = "trying kernel " + candidate_.source.name + " with " + NameOf(tried);
      rig_.reporter.announce_once(news, news);
    }
    bool is_conclusive = false;
    executable = is_proved || !rig_.is_engine ? candidate_.Load(draft, route_)
                                              : candidate_.Prove(draft, route_, is_conclusive);
    is_news &= is_conclusive;
    verdict.form = NameOf(style = tried);
    return true;
  } catch (const mil::Error& error) {
    Note(tried, error.what());
    failure_.reset();
  } catch (const DeviceError& error) {
    if (IsBeyondForms(error)) throw;
    Note(tried, error.what());
    failure_ = error;
    is_news &= error.kind == DeviceError::Kind::kLasting;
  }
  return false;
}

bool Climb::Investigate(const Style& extra) {
  const Style before = lessons_.Known(route_);
  std::vector<const Feature*> order;
  for (const Feature& feature : Features()) order.push_back(&feature);
  std::ranges::stable_partition(order, &Feature::is_basic);

  if (tested_.empty()) {
    const std::string news = "kernel " + candidate_.source.name + " fails on the " +
                             rig_.device.routes()[route_] +
                             " route; looking for the cause with tiny programs";
    rig_.reporter.announce_once(news, news);
  }
  // An error that nobody has reported counts as passing, and may yet be the form's fault.
  if (tested_.empty() || failure_->kind != DeviceError::Kind::kLasting)
    is_ailing = !lessons_.IsHealthy(route_);

  // Each lesson changes the form, which may then have further features. Tiny programs try those first, too.
  for (bool has_learned = true; has_learned && !is_ailing;) {
    has_learned = false;
    const Style known = lessons_.Known(route_);
    std::optional<Draft> draft;
    try {
      draft = candidate_.In(StartingWith(extra));
    } catch (const mil::Error&) {
      break;  // The next try notes it.
    }
    for (const Feature* feature : order) {
      const mil::Program* const program = feature->witness ? draft->Find(*feature) : nullptr;
      if (!program) continue;
      if (known.contains(feature) && !feature->avoid) {
        verdict.reasons += "\n  Every form needs " + feature->name + ", on which this system fails.";
        is_hopeless_ = true;
        return false;
      }
      if (!known.contains(feature) && tested_.insert(feature).second) {
        has_learned = lessons_.Blames(*feature, *program, route_);
        is_ailing = lessons_.WasAiling(route_);
        if (has_learned || is_ailing) break;
      }
    }
  }
  return lessons_.Known(route_) != before;
}

Style Climb::StartingWith(Style extra) {
  if (!rig_.is_engine) return extra;
  extra.merge(lessons_.Known(route_));
  if (!candidate_.source.is_foreign) extra.merge(Presumed(rig_.chip));
  return extra;
}

void Climb::Note(const Style& tried, const std::string& reason) {
  const bool is_repeated = std::exchange(last_reason_, reason) == reason;
  verdict.reasons += "\n  " + NameOf(tried) + ": " + (is_repeated ? "the same" : reason) + ".";
}

}  // namespace ane::proof
