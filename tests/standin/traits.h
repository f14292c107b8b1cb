// What a fault can pick a program by. __init__.py lists the traits. They are worked out apart from the
// product's own features (cc/proof/features.cc), so that each checks the other.
#pragma once

#include <set>
#include <string>

#include "engine.h"
#include "mil/ir.h"

class Traits {
 public:
  Traits(EngineSource source, const ane::mil::Program& program);

  // Whether the program has any of the traits that the setting lists.
  bool Match(const char* setting) const;

 private:
  bool Has(const std::string& trait) const;

  std::set<std::string> names_{"any"};
  int operations_ = 0, inputs_ = 0;
};

// The program with zeros for the result of every operation of this kind.
ane::mil::Program WithZeroResults(const ane::mil::Program& program, const std::string& kind);
