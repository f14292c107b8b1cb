// Takes the place of evaluation, so that `jax-ane bench` can time the host alone. The host stages, binds and
// reads back as ever, in the real device's surfaces, but nothing is computed: the results are meaningless.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <thread>

#include "runtime/surface_pool.h"

namespace ane {

class NullDevice {
 public:
  NullDevice(Device& device, size_t max_idle_bytes, Counter& live_surfaces)
      : outputs_(device, max_idle_bytes, live_surfaces, kResult) {}

  // Switch only while no call is running.
  void Enable(bool enabled, double backward_seconds) {
    enabled_ = enabled;
    backward_seconds_ = backward_seconds;
  }
  bool enabled() const { return enabled_; }

  // The host never writes to an output, so one that was filled when it was new stays so, at no cost.
  SharedSurface TakeOutput(size_t size_bytes) { return outputs_.Take(size_bytes); }

  void Evaluate(bool is_backward) const {
    if (is_backward) std::this_thread::sleep_for(std::chrono::duration<double>(backward_seconds_));
  }

 private:
  static constexpr float kResult = 0.25f;  // Positive, in case the host takes its logarithm.

  SurfacePool outputs_;
  std::atomic<bool> enabled_ = false;
  std::atomic<double> backward_seconds_ = 0;
};

}  // namespace ane
