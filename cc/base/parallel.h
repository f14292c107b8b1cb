// The process's one pool of compute threads. It starts on first use.
#pragma once

#include <cstddef>
#include <functional>

namespace ane {

// How many threads can share one loop, the caller included: the CPUs that this process may run on.
int NumThreads();

// Calls `body(i)` for every i below `count`, in any order, and returns when all calls have finished. The
// caller takes part, so loops may nest and several threads may run loops at once. If a call throws, those not
// yet started are skipped and the first exception is rethrown. Every call runs in the caller's floating-point
// mode.
void ParallelFor(size_t count, const std::function<void(size_t index)>& body);

// Calls `body(begin, end)` for consecutive ranges of `grain` indices; the last may be shorter. The ranges do
// not depend on the number of threads, so partial results kept by `begin / grain` combine reproducibly.
void ParallelFor(size_t count, size_t grain, const std::function<void(size_t begin, size_t end)>& body);

}  // namespace ane
