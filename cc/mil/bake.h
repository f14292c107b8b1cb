// Turns inputs of a program into constants in its blob file, and their products into 1x1 convolutions.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "base/half.h"
#include "mil/ir.h"

namespace ane::mil {

struct BakedInput {
  const Half* values;  // Row-major, with `row_stride` elements from one run of the last axis to the next.
  size_t row_stride;
  bool is_int8;  // Whether a convolution's weights are rounded to int8, with a scale for each output channel.
};

struct Baked {
  Program program;      // The other inputs, and the outputs, keep their names. Its text depends on no value.
  std::string weights;  // The blob file.
};

// `inputs` is keyed by position in the signature.
Baked Bake(const Program& program, const std::map<size_t, BakedInput>& inputs);

}  // namespace ane::mil
