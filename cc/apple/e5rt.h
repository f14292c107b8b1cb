// The route through the `e5rt_` functions of the private Espresso framework, which ANEForge found and has run
// on macOS 26.
#pragma once

#include <memory>

#include "apple/route.h"

namespace ane::apple {

// Call it inside ObjC::Run. Throws std::runtime_error with the reason if the route is not available.
std::unique_ptr<Route> OpenE5rt(std::shared_ptr<Host> host);

}  // namespace ane::apple
