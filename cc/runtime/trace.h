// A record of what each thread did when, for `jax-ane bench`.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace ane {

using Clock = std::chrono::steady_clock;

// Thread-safe. It records only between Start and Stop.
class Trace {
 public:
  struct Span {
    std::string kind, name;
    std::thread::id thread;
    std::chrono::duration<double> begin, end;  // Since Start.
  };

  void Start() {
    std::lock_guard lock(mutex_);
    spans_.clear();
    start_ = Clock::now();
    recording_ = true;
  }

  std::vector<Span> Stop() {
    std::lock_guard lock(mutex_);
    recording_ = false;
    return std::exchange(spans_, {});
  }

  void Add(std::string_view kind, std::string_view name, Clock::time_point begin, Clock::time_point end) {
    if (!recording_) return;
    std::lock_guard lock(mutex_);
    spans_.push_back(
        {std::string(kind), std::string(name), std::this_thread::get_id(), begin - start_, end - start_});
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> recording_ = false;
  Clock::time_point start_;
  std::vector<Span> spans_;
};

}  // namespace ane
