// Products with float16 operands on x86-64, which convert while they pack.
//
// A BLAS needs such operands widened first, and then copies them again into its own order. With a few hundred
// rows those two passes over the weights cost a fifth as much as the arithmetic.
#pragma once

#include "base/blas.h"

namespace ane {

// Computes `product` on this thread, or returns false if this CPU has no kernel. Its `k` must be positive.
// An element's bits depend only on its own row and column of the operands.
bool MultiplyPacked(const Product& product);

}  // namespace ane
