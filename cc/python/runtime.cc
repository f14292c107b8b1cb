#include "python/bindings.h"

namespace ane {

void BindRuntime(nanobind::module_) {}

}  // namespace ane
