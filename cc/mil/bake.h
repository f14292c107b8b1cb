// Turns inputs of a program into constants in its blob file, and their products into 1x1 convolutions.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "mil/baked_values.h"
#include "mil/ir.h"

namespace ane::mil {

struct Baked {
  Program program;      // The other inputs, and the outputs, keep their names. Its text depends on no value.
  std::string weights;  // The blob file.
};

// `inputs` is keyed by position in the signature.
Baked Bake(const Program& program, const std::map<size_t, BakedInput>& inputs);

}  // namespace ane::mil
