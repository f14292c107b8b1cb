// Two processes that used one engine at once have frozen a Mac for 20 minutes (shibukawa/hwnpu), so ours take
// turns. A turn is one load or evaluation, and not a process's life: the processes of a cluster, or a parent
// and its child, wait for each other's results.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/device.h"

namespace ane::apple {

// Thread-safe.
class Turns {
 public:
  // Processes meet at two lock files in `root`/var/tmp, which all users share. If those do not open, this
  // says so, and never waits.
  explicit Turns(const std::string& root);

  // Calls `load`, and later evaluates its result, only while no other of our processes uses the engine.
  std::unique_ptr<Executable> Load(const std::function<std::unique_ptr<Executable>()>& load) const;

 private:
  class Locks;
  class Program;
  std::shared_ptr<Locks> locks_;
};

}  // namespace ane::apple
