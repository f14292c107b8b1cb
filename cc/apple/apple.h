// The Neural Engine of a Mac, reached through Apple's private AppleNeuralEngine framework.
//
// Everything is looked up at run time below `root`, a path prefix that is empty on a Mac. The driver
// therefore builds anywhere, and tests point it at a stand-in for Apple's libraries.
#pragma once

#include <memory>
#include <string>

#include "device/device.h"

namespace ane {

// Throws a DeviceError of Step::kOpen with the reason when there is no engine that we can drive.
std::unique_ptr<Device> OpenAppleDevice(const std::string& root);

// What to `dlopen` for Accelerate's `cblas_sgemm`. It lives in dyld's shared cache: never test for the file.
inline std::string AcceleratePath(const std::string& root) {
  return root + "/System/Library/Frameworks/Accelerate.framework/Accelerate";
}

}  // namespace ane
