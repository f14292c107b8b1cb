#include "runtime/lane.h"

#include <utility>

namespace ane {

void Lane::Submit(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return job();
  }
  if (!thread_.joinable()) thread_ = std::thread(&Lane::Work, this);
  jobs_.push_back(std::move(job));
  wake_.notify_one();
}

void Lane::Stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  std::thread thread = std::move(thread_);
  wake_.notify_one();
  lock.unlock();
  if (thread.joinable()) thread.join();
}

void Lane::Work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopped_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace ane
