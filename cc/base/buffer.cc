#include "base/buffer.h"

#include <sys/mman.h>

#include <new>

namespace ane {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr size_t kLeastMappedBytes = 512 << 10;

void* Map(size_t size_bytes) {
  void* const data = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(data, size_bytes, MADV_HUGEPAGE);  // Only advice, so a refusal changes nothing.
#endif
  return data;
}

}  // namespace

void Buffer::Free::operator()(void* data) const {
  if (size_bytes < kLeastMappedBytes) return ::operator delete(data, kAlignment);
  munmap(data, size_bytes);
}

void Buffer::Replace(size_t size_bytes) {
  data_ = {nullptr, Free{0}};
  data_ = {size_bytes < kLeastMappedBytes ? ::operator new(size_bytes, kAlignment) : Map(size_bytes),
           Free{size_bytes}};
}

}  // namespace ane
