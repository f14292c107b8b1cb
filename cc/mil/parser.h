#pragma once

#include <string_view>

#include "mil/ir.h"

namespace ane::mil {

// Reads the 1.3 or the 1.0 dialect. Inline arguments become constants. Declared types are taken on trust and
// any operation is accepted: Verify (mil/types.h) checks both. Throws an Error that names the line.
Program Parse(std::string_view text);

}  // namespace ane::mil
