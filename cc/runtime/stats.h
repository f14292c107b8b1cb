// Running totals, which jax_ane/_runtime.py documents.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "runtime/trace.h"

namespace ane {

using Counter = std::atomic<int64_t>;

// The time spent in one kind of work.
struct Timer {
  const char* kind;
  Trace& trace;
  Counter total{0};
};

struct Stats {
  Trace trace;
  Counter compiles{0}, dispatches{0}, probes{0}, retries{0}, recomputes{0};
  Counter weight_bytes_staged{0}, weight_bytes_baked{0}, activation_bytes_moved{0}, weight_grad_calls{0};
  Timer device_ns{"device", trace}, staging_ns{"staging", trace}, weight_grad_ns{"dW", trace};
  Counter fallbacks{0}, nonfinite_calls{0}, live_surfaces{0};
};

// Adds the length of its own life to a timer.
class Stopwatch {
 public:
  explicit Stopwatch(Timer& timer) : timer_(timer) {}
  ~Stopwatch() {
    const Clock::time_point end = Clock::now();
    timer_.total += std::chrono::nanoseconds(end - start_).count();
    timer_.trace.Add(timer_.kind, timer_.kind, start_, end);
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  Timer& timer_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace ane
