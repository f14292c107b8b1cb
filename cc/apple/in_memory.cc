#include "apple/apple.h"

namespace ane {

std::unique_ptr<Device> OpenAppleDevice(const std::string&) {
  throw DeviceError(DeviceError::Step::kOpen, "this build has no Neural Engine driver");
}

}  // namespace ane
