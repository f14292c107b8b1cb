// Threads with a main thread's stack. macOS gives a std::thread 512 KB, which is too little for the BLAS and
// for whatever XLA goes on to run on a thread of ours.
#pragma once

#include <pthread.h>

#include <cstddef>
#include <functional>

namespace ane {

inline constexpr size_t kStackBytes = size_t{8} << 20;

// The caller must join or detach the thread. `body` may not throw. Throws std::system_error.
pthread_t StartThread(std::function<void()> body);

}  // namespace ane
