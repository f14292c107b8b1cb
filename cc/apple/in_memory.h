// The route through `_ANEInMemoryModel`, which maderix/ANE found and others have run on macOS 15 to 27.
#pragma once

#include <memory>

#include "apple/route.h"

namespace ane::apple {

// Call it inside ObjC::Run. Throws std::runtime_error with the reason if the route is not available.
std::unique_ptr<Route> OpenInMemory(std::shared_ptr<Host> host);

}  // namespace ane::apple
