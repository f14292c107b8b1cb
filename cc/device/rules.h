// The constraints C1 to C23, from which every Chip (device/chips.h) is derived. chips.cc holds the table.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "device/chips.h"

namespace ane {

struct Rule {
  std::string_view id;
  std::string_view statement;
  std::string_view symptom;
  // "checker" (mil/check.h), "driver", "ranges" (runtime/ranges.h), "loader" or "ladder" (proof/).
  std::string_view upheld_by;
  // For m1 to m5: the number that the statement speaks of, 1 if it has none, and 0 where the rule is void.
  std::array<int, 5> limits;
  std::string_view evidence;  // All of it is other people's measurement.

  // `portable` has the tightest of the five.
  int LimitOn(std::string_view chip) const;
};

std::span<const Rule> Rules();

inline const Rule& RuleNumbered(int number) { return Rules()[number - 1]; }

}  // namespace ane
