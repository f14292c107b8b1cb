// The one place where MIL text is written.
#pragma once

#include <string>
#include <string_view>

#include "mil/ir.h"

namespace ane::mil {

enum class Dialect { k1_3, k1_0 };

// Prints every input, and the operations that an output depends on (C17).
std::string Print(const Program& program, Dialect dialect = Dialect::k1_3);

// Whether MIL allows `name` as an identifier.
bool IsIdentifier(std::string_view name);

}  // namespace ane::mil
