// Tiny programs that each show one feature and as little else as possible: unless the feature is about them,
// they have one input and one output, both wide, and beside the feature only `add` and `mul`.
#pragma once

#include <cstdint>
#include <string>

#include "mil/ir.h"

namespace ane::proof::witness {

// No feature at all. Its names are new each time, so that no cache stands in for the compiler.
mil::Program Canary();

// One operation that is elementwise, a reduction, a product or a move.
mil::Program Operation(const std::string& kind);

mil::Program Comparisons();
mil::Program Select();
mil::Program ConstantNumerator();
mil::Program ProductAcrossBatch();
mil::Program Softmax(int64_t length);
mil::Program Attention(int64_t keys);
mil::Program StreamedAttention();
mil::Program NarrowProducts();
mil::Program NarrowPorts();
mil::Program TransposedInput();
mil::Program SharedFactor();
mil::Program ReadOutput();
mil::Program Identity(bool is_sole_output);
mil::Program SeveralPorts(bool are_equal);

}  // namespace ane::proof::witness
