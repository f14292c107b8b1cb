// The parts of the extension module `jax_ane._native`.
#pragma once

#include <nanobind/nanobind.h>

namespace ane {

void BindBridge(nanobind::module_ module);
void BindEmulator(nanobind::module_ module);
void BindFrozen(nanobind::module_ module);
void BindHardware(nanobind::module_ module);
void BindMil(nanobind::module_ module);
void BindPlan(nanobind::module_ module);
void BindRuntime(nanobind::module_ module);

}  // namespace ane
