#include "python/bindings.h"

NB_MODULE(_native, module) {
  module.attr("jaxlib_version") = ANE_JAXLIB_VERSION;
  ane::BindMil(module.def_submodule("mil", "Typed MIL programs: builder, parser, printer and checker."));
  ane::BindEmulator(
      module.def_submodule("emulator", "The emulator and its numeric routines, on NumPy arrays."));
  ane::BindHardware(module.def_submodule("hardware", "The machine, and devices with nothing in between."));
  ane::BindBridge(module.def_submodule("bridge", "Programs and surfaces by handle."));
  ane::BindPlan(module.def_submodule("plan", "What the compiler tells the runtime about a kernel."));
  ane::BindFrozen(module);
  ane::BindRuntime(module);
}
