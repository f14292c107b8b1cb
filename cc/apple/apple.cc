#include "apple/apple.h"

#include "apple/in_memory.h"
#include "apple/system.h"

namespace ane {

std::unique_ptr<Device> OpenAppleDevice(const std::string& root) {
  std::string failure = "this does not look like a Mac: ";
  try {
    const apple::Machine machine = apple::Machine::Identify(root);
    failure = "on " + machine.ToString() + ", ";
    return apple::OpenInMemory(root, machine);
  } catch (const std::exception& error) {
    throw DeviceError(DeviceError::Step::kOpen, failure + error.what());
  }
}

}  // namespace ane
