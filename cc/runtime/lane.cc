#include "runtime/lane.h"

#include <utility>

namespace ane {

void Lane::Submit(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return job();
  }
  if (idle_ <= jobs_.size() && threads_.size() < max_threads_) threads_.emplace_back(&Lane::Work, this);
  jobs_.push_back(std::move(job));
  wake_.notify_one();
}

void Lane::Stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  std::vector<std::thread> threads = std::exchange(threads_, {});
  wake_.notify_all();
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
}

void Lane::Work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    ++idle_;
    wake_.wait(lock, [&] { return stopped_ || !jobs_.empty(); });
    --idle_;
    if (jobs_.empty()) return;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace ane
