// A device that computes nothing, so that `jax-ane bench` can time the host alone. The host stages, binds and
// reads back as ever, in a real device's surfaces, but the results are meaningless.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "base/half.h"
#include "device/device.h"

namespace ane {

class NullDevice final : public Device {
 public:
  explicit NullDevice(Device& real) : real_(real) {}

  // How long each evaluation of a backward program sleeps.
  void set_backward_seconds(double seconds) { backward_seconds_ = seconds; }

  std::string name() const override { return "null"; }
  std::string chip() const override { return real_.chip(); }

  // It holds its result already. The host never writes to an output, so reusing it as one costs nothing.
  std::unique_ptr<Surface> NewSurface(size_t size_bytes) override {
    std::unique_ptr<Surface> surface = real_.NewSurface(size_bytes);
    const SurfaceLock memory(*surface, Surface::Access::kWrite);
    std::fill_n(memory.data<Half>(), size_bytes / sizeof(Half), ToHalf(kResult));
    return surface;
  }

  std::unique_ptr<Executable> Load(const ProgramSource& source) override {
    return std::make_unique<Program>(*this, source.is_backward);
  }

 private:
  // Positive, in case the host takes its logarithm, and the least peak that runtime/ranges.cc never takes for
  // an underflow, so that it gives no cause for a retry.
  static constexpr float kResult = 2;

  class Program final : public Executable {
   public:
    Program(const NullDevice& device, bool sleeps) : device_(device), sleeps_(sleeps) {}

    void Evaluate(std::span<Surface* const>, std::span<Surface* const>) override {
      if (sleeps_) std::this_thread::sleep_for(std::chrono::duration<double>(device_.backward_seconds_));
    }

   private:
    const NullDevice& device_;
    const bool sleeps_;
  };

  Device& real_;
  std::atomic<double> backward_seconds_ = 0;
};

}  // namespace ane
