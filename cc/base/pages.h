// Advice to Linux about memory. Elsewhere these do nothing.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace ane {

// Says that memory which may be untouched is about to be written in full. XLA maps its temporaries afresh in
// every run, and faulting in a model's gradients 4 KiB at a time can cost as much as computing them. Like
// NumPy, this asks Linux for huge pages. It is only advice, so a refusal changes nothing.
inline void ExpectToFill([[maybe_unused]] void* data, [[maybe_unused]] size_t size_bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  if (size_bytes < kHugePageBytes / 8) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data),
                  begin = address / kHugePageBytes * kHugePageBytes;
  const uintptr_t end = (address + size_bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// glibc keeps what XLA's compiler has freed, a hundred megabytes or more, although large buffers cannot use
// it.
inline void ReturnFreedMemory() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

}  // namespace ane
