// The features of a program that an engine may fail on, each with a tiny program that tests it and a form
// that does without it. docs/proof.md lists them.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "chips/chips.h"
#include "proof/form.h"

namespace ane::proof {

struct Feature {
  std::string name;    // Lessons are kept by it.
  std::string remedy;  // The name of the form without it, which verdicts hold. Empty if there is none.
  std::function<bool(const mil::Program&)> is_in;
  // Is given a program that has the feature. Null if no tiny program can show it.
  std::function<mil::Program(const mil::Program&)> witness;
  std::function<Form(const mil::Program&, const Chip&)> avoid;
  // It is reported to fail at this step in some programs only, so that its witness does not clear it.
  std::optional<DeviceError::Step> suspected_at = std::nullopt;
  bool is_basic = false;  // The witnesses of others have it too, so it is tested first.
};

// In the order in which they are avoided. What a remedy brings in comes later, except among opposites.
std::span<const Feature> Features();

// Features to avoid. Being pointers into one table, they come in its order.
using Style = std::set<const Feature*>;

// Takes the names of remedies. Throws std::logic_error if one is unknown.
Style StyleOf(std::initializer_list<std::string_view> remedies);
std::string NameOf(const Style& style);
std::optional<Style> StyleNamed(std::string_view name);

struct Draft {
  Style style;  // Only what made a difference.
  Form form;

  // The first of its programs that has the feature, or null.
  const mil::Program* Find(const Feature& feature) const;
};

// Throws a mil::Error if a remedy does not suit the program.
Draft Restyle(const mil::Code& code, const Style& style, const Chip& chip);

// What programs of ours avoid from the start, for want of a precedent.
Style Presumed(const Chip& chip);

// The part of that which one program can do with the inputs that it has, and so the compiler does.
mil::Code WithPrecedent(const mil::Program& program, const Chip& chip);

}  // namespace ane::proof
