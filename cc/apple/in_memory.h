// The route through `_ANEInMemoryModel`, which maderix/ANE found and others have run on macOS 15 to 27.
#pragma once

#include <memory>
#include <string>

#include "apple/system.h"
#include "device/device.h"

namespace ane::apple {

// Throws std::runtime_error with the reason if the route is not available.
std::unique_ptr<Device> OpenInMemory(const std::string& root, const Machine& machine);

}  // namespace ane::apple
