// The Neural Engine of a Mac, reached through Apple's private frameworks by two routes: "in-memory" and
// "e5rt".
//
// Everything is looked up at run time below `root`, a path prefix that is empty on a Mac. The driver
// therefore builds anywhere, and tests point it at a stand-in for Apple's libraries.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"

namespace ane {

// Best first.
std::vector<std::string> AppleRouteNames();

// The device has only the route that is wanted or, for "auto", every route that this system offers. Throws a
// DeviceError of Step::kOpen with the reason when there is no engine that we can drive.
std::unique_ptr<Device> OpenAppleDevice(const std::string& root, const std::string& wanted);

// For each route, why this system does not offer it; empty if it does.
std::map<std::string, std::string> SurveyAppleRoutes(const std::string& root);

// What to `dlopen` for Accelerate's `cblas_sgemm`. It lives in dyld's shared cache: never test for the file.
inline std::string AcceleratePath(const std::string& root) {
  return root + "/System/Library/Frameworks/Accelerate.framework/Accelerate";
}

}  // namespace ane
