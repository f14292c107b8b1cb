#include "python/bindings.h"

NB_MODULE(_native, module) {
  // JAX's caches can outlive the interpreter, with our plans in them. This setting holds for our domain alone.
  nanobind::set_leak_warnings(false);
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
