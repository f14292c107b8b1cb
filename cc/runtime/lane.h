#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace ane {

// Runs jobs in order on one thread, which starts with the first job. Jobs must not throw.
class Lane {
 public:
  ~Lane() { Stop(); }

  void Submit(std::function<void()> job);
  // Finishes the queued jobs and ends the thread. Later jobs run inside Submit.
  void Stop();

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> jobs_;
  std::thread thread_;
  bool stopped_ = false;
};

}  // namespace ane
