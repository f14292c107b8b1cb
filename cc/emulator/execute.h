#pragma once

#include <span>

#include "base/blas.h"
#include "chips/chips.h"
#include "emulator/arithmetic.h"
#include "emulator/steps.h"

namespace ane::emulator {

template <class T>
struct Memory {
  std::span<const T* const> inputs;
  std::span<T* const> outputs;
  const T* constants;
  T* arena;
};

// Runs a schedule in the arithmetic of T, which is Half or float (see kernels.h). `chip` is the one that the
// schedule was made for. Only Half has an exact arithmetic.
template <class T>
void Execute(const Schedule& schedule, const Memory<T>& memory, const Blas& blas, const Chip* chip,
             Arithmetic arithmetic);

}  // namespace ane::emulator
