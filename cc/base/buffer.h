#pragma once

#include <cstddef>
#include <memory>

namespace ane {

constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t RoundUp(size_t a, size_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Uninitialized, 64-byte aligned memory that only grows. A large one has pages of its own, since a heap
// would keep them resident long after it is gone.
class Buffer {
 public:
  // Growing loses the contents.
  template <class T>
  T* Reserve(size_t count) {
    if (count * sizeof(T) > data_.get_deleter().size_bytes) Replace(count * sizeof(T));
    return static_cast<T*>(data_.get());
  }

 private:
  struct Free {
    size_t size_bytes;
    void operator()(void* data) const;
  };

  void Replace(size_t size_bytes);

  std::unique_ptr<void, Free> data_{nullptr, Free{0}};
};

}  // namespace ane
