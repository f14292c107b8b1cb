#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace ane {

// Runs jobs in order on threads that start when they are first needed. Jobs must not throw.
class Lane {
 public:
  explicit Lane(size_t max_threads = 1) : max_threads_(max_threads) {}
  ~Lane() { Stop(); }

  void Submit(std::function<void()> job);
  // Finishes the queued jobs and ends the threads. Later jobs run inside Submit.
  void Stop();

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::thread> threads_;
  const size_t max_threads_;
  size_t idle_ = 0;
  bool stopped_ = false;
};

}  // namespace ane
