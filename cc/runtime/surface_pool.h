#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "device/device.h"
#include "runtime/stats.h"

namespace ane {

using SharedSurface = std::shared_ptr<Surface>;

// Reuses surfaces by size: a new one costs a system call, and a fault for each page. Thread-safe.
//
// The pool grows only a little beyond the most that was ever in use at once, however many sizes come and go.
class SurfacePool {
 public:
  SurfacePool(Device& device, size_t max_idle_bytes, Counter& live_surfaces)
      : device_(device), max_idle_bytes_(max_idle_bytes), live_surfaces_(live_surfaces) {}
  ~SurfacePool() { Trim(0); }

  // The contents are unspecified. The surface returns to the pool with its last owner, and must not outlive
  // it.
  SharedSurface Take(size_t size_bytes);

 private:
  struct Idle {
    size_t size_bytes;
    std::unique_ptr<Surface> surface;
  };

  std::unique_ptr<Surface> Acquire(size_t size_bytes);
  void Release(size_t size_bytes, std::unique_ptr<Surface> surface);
  void Trim(size_t idle_bytes);

  Device& device_;
  const size_t max_idle_bytes_;
  Counter& live_surfaces_;
  std::mutex mutex_;
  std::list<Idle> idle_;  // Most recently used first.
  size_t idle_bytes_ = 0, used_bytes_ = 0, peak_used_bytes_ = 0;
};

}  // namespace ane
