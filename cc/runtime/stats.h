// Running totals, which jax_ane/_runtime.py documents.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ane {

using Counter = std::atomic<int64_t>;

struct Stats {
  Counter compiles{0}, dispatches{0}, retries{0}, recomputes{0};
  Counter weight_bytes_staged{0}, activation_bytes_moved{0}, weight_grad_calls{0};
  Counter device_ns{0}, staging_ns{0}, weight_grad_ns{0};
  Counter fallbacks{0}, nonfinite_calls{0}, live_surfaces{0};
};

// Adds the length of its own life to a counter.
class Stopwatch {
 public:
  explicit Stopwatch(Counter& total_ns) : total_ns_(total_ns) {}
  ~Stopwatch() { total_ns_ += std::chrono::nanoseconds(Clock::now() - start_).count(); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  using Clock = std::chrono::steady_clock;
  Counter& total_ns_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace ane
