// What a custom call says of the kernel that it runs.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "runtime/array.h"

namespace ane {

struct Kernel {
  std::string key;   // A hash of all the rest.
  std::string name;  // For messages.
  std::string plan, forward_mil, backward_mil;
  std::string source = "";   // The user's line, for messages.
  uintptr_t site = 0;        // The same for the calls from one place in one executable, and for no others.
  bool is_checked = true;    // False where `ane.audit` wants to see the device's own results.
  bool is_returned = false;  // Whether its forward results go on to be those of the user's function.
};

using Arrays = std::span<const Array>;

}  // namespace ane
