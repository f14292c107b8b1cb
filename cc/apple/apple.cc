#include "apple/apple.h"

#include "apple/in_memory.h"
#include "apple/system.h"

namespace ane {

std::unique_ptr<Device> OpenAppleDevice(const std::string& root) {
  std::string failure = "could not open the Neural Engine, which needs an Apple Silicon Mac: ";
  try {
    const apple::Machine machine = apple::Machine::Identify(root);
    failure = "could not open the Neural Engine on " + machine.ToString() + ": ";
    return apple::OpenInMemory(root, machine);
  } catch (const std::exception& error) {
    throw DeviceError(DeviceError::Step::kOpen, failure + error.what());
  }
}

}  // namespace ane
