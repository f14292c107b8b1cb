#include "proof/lessons.h"

#include "proof/witnesses.h"

namespace ane::proof {

bool IsBeyondForms(const DeviceError& error) {
  return error.step == DeviceError::Step::kAllocate || error.kind == DeviceError::Kind::kTooManyCompiles;
}

Style Lessons::Known(size_t route) {
  const std::string name = rig_.device.routes()[route];
  Style known;
  for (const Feature& feature : Features()) {
    if (kept_.Find(name, feature.name)) known.insert(&feature);
  }
  return known;
}

void Lessons::Learn(const Feature& feature, size_t route, const DeviceError& failure) {
  kept_.Keep(rig_.device.routes()[route], feature.name, {feature.name, failure.what()},
             /*is_lasting=*/failure.kind == DeviceError::Kind::kLasting);
  Announce(feature, route);
}

void Lessons::Announce(const Feature& feature, size_t route) {
  const std::string name = rig_.device.routes()[route];
  const std::optional<Verdict> lesson = kept_.Find(name, feature.name);
  if (!lesson) return;
  const std::string finding = "on this system the " + name + " route fails on " + feature.name;
  rig_.reporter.announce_once(finding, finding +
                                           (feature.avoid ? ", so programs start with " + feature.remedy
                                                          : ", which nothing can replace") +
                                           " (" + lesson->reasons + ")");
}

std::optional<DeviceError> Lessons::FailureOf(const mil::Program& witness, const Style& style, size_t route) {
  // The device judges it, whatever the checker would say.
  const ProgramSource source{
      .name = "a test of the device", .code = mil::Code(witness), .weights = "", .is_foreign = true};
  try {
    Candidate candidate(rig_, source, nullptr);
    bool is_conclusive;
    candidate.Prove(candidate.In(style), route, is_conclusive);
    return std::nullopt;
  } catch (const DeviceError& error) {
    if (IsBeyondForms(error)) throw;
    return error;
  }
}

bool Lessons::Blames(const Feature& feature, const mil::Program& program, size_t route) {
  const std::optional<DeviceError> failure = FailureOf(feature.witness(program), Known(route), route);
  if (!failure || !IsHealthy(route) || failure->kind == DeviceError::Kind::kTooManyPrograms) return false;
  Learn(feature, route, *failure);
  return true;
}

bool Lessons::IsHealthy(size_t route) {
  const Style older = StyleOf({"the 1.0 dialect"}), known = Known(route);
  const Feature& dialect = **older.begin();
  ailing_routes_.insert(route);
  if (const auto failure = FailureOf(witness::Canary(), known, route)) {
    const bool is_full = failure->kind == DeviceError::Kind::kTooManyPrograms;
    if (is_full || known.contains(&dialect) || FailureOf(witness::Canary(), older, route)) return false;
    // A bad moment may have passed in between, and would cost every later program its dialect.
    if (failure->kind == DeviceError::Kind::kLasting || FailureOf(witness::Canary(), known, route))
      Learn(dialect, route, *failure);
  }
  ailing_routes_.erase(route);
  return true;
}

}  // namespace ane::proof
