// Compiles in another process. Some systems allow each process only so many compiles (C11), but all of them
// share the system's cache of compiled programs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"

namespace ane::proof {

// Runs `command`, followed by the route's name and the size of the MIL text, with the text and then the
// weights on its standard input. Throws a DeviceError with its output unless it succeeds.
void CompileInHelper(std::vector<std::string> command, const std::string& route, const ProgramSource& source);

// The helper's side. Returns its exit status.
int ServeParent(const std::function<std::unique_ptr<Device>()>& open_device, const std::string& route,
                ProgramSource source);

}  // namespace ane::proof
