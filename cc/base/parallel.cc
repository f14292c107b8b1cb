#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/thread.h"

namespace ane {
namespace {

// OpenBLAS has buffers for a fixed number of concurrent callers.
constexpr int kMaxThreads = 32;

// Loops come in bursts, and waking a sleeping thread takes about this long.
constexpr std::chrono::microseconds kSpinTime{60};

int AvailableCpus() {
#if defined(__linux__)
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

template <class Condition>
bool SpinUntil(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

struct Loop {
  Loop(size_t count, const std::function<void(size_t)>& body) : count(count), body(body) {
    std::fegetenv(&float_mode);
  }

  void Work() noexcept {
    try {
      for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(i);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  const size_t count;
  const std::function<void(size_t)>& body;
  // XLA's threads flush subnormals and others do not; a result must not depend on which thread took it.
  std::fenv_t float_mode;
  std::atomic<size_t> next = 0;
  std::atomic<int> helpers = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
};

class Pool {
 public:
  // Never destroyed, and its threads never joined, so a loop may still be running when the process exits.
  static Pool& Get() {
    static Pool* const pool = new Pool;
    return *pool;
  }

  void Run(Loop& loop) {
    {
      std::lock_guard lock(mutex_);
      open_.push_back(&loop);
      any_open_ = true;
    }
    for (size_t i = 1; i < std::min<size_t>(loop.count, NumThreads()); ++i) opened_.notify_one();
    loop.Work();
    std::unique_lock lock(mutex_);
    Close(loop);
    lock.unlock();
    const auto finished = [&] { return loop.helpers == 0; };
    if (SpinUntil(finished)) return;
    lock.lock();
    left_.wait(lock, finished);
  }

 private:
  Pool() {
    try {
      for (int i = 1; i < NumThreads(); ++i) pthread_detach(StartThread([this] { Help(); }));
    } catch (const std::system_error&) {
      // The process may start no more threads. Those that did start hold `this`, and loops finish without the
      // rest.
    }
  }

  void Close(Loop& loop) {
    std::erase(open_, &loop);
    any_open_ = !open_.empty();
  }

  [[noreturn]] void Help() {
    for (;;) {
      SpinUntil([&] { return any_open_.load(std::memory_order_relaxed); });
      std::unique_lock lock(mutex_);
      opened_.wait(lock, [&] { return !open_.empty(); });
      Loop& loop = *open_.front();
      ++loop.helpers;
      lock.unlock();
      std::fesetenv(&loop.float_mode);
      loop.Work();
      lock.lock();
      Close(loop);
      if (--loop.helpers == 0) left_.notify_all();  // From here on `loop` may be gone.
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_, left_;
  std::vector<Loop*> open_;  // Loops that may have indices left.
  std::atomic<bool> any_open_ = false;
};

}  // namespace

int NumThreads() {
  static const int threads = std::clamp(AvailableCpus(), 1, kMaxThreads);
  return threads;
}

void ParallelFor(size_t count, const std::function<void(size_t)>& body) {
  if (count <= 1 || NumThreads() == 1) {
    for (size_t i = 0; i < count; ++i) body(i);
    return;
  }
  Loop loop(count, body);
  Pool::Get().Run(loop);
  if (loop.error) std::rethrow_exception(loop.error);
}

void ParallelFor(size_t count, size_t grain, const std::function<void(size_t, size_t)>& body) {
  grain = std::max<size_t>(grain, 1);
  ParallelFor((count + grain - 1) / grain,
              [&](size_t i) { body(i * grain, std::min(count, (i + 1) * grain)); });
}

}  // namespace ane
