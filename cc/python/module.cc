#include "python/bindings.h"

NB_MODULE(_native, module) {
  ane::BindMil(module.def_submodule("mil", "Typed MIL programs: builder, parser, printer and checker."));
  ane::BindRuntime(module);
}
