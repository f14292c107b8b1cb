#pragma once

#include "runtime/runtime.h"

namespace ane {

// The options of a process without Python, from the variables that jax_ane/_runtime.py reads in one with it.
// Throws std::invalid_argument.
Options OptionsFromEnvironment();

}  // namespace ane
