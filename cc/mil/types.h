// The operations that the Neural Engine is known to run: their arguments and result types.
#pragma once

#include "mil/arguments.h"
#include "mil/ir.h"

namespace ane::mil {

// The result type of `operation`, whose arguments lie in `program`. Throws an Error if the operation is
// unknown or an argument is missing, unexpected or ill-typed.
Type InferType(const Program& program, const Operation& operation);

// Throws an Error, naming the line, unless every operation is known, well typed and declared with its true
// type.
void Verify(const Program& program);

}  // namespace ane::mil
