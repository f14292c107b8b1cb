#include "python/bindings.h"

namespace ane {

void BindMil(nanobind::module_) {}

}  // namespace ane
