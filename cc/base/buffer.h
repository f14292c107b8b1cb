#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace ane {

constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t RoundUp(size_t a, size_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Uninitialized, 64-byte aligned memory that only grows.
class Buffer {
 public:
  // Growing loses the contents.
  template <class T>
  T* Reserve(size_t count) {
    if (count * sizeof(T) > size_bytes_) {
      size_bytes_ = 0;
      data_.reset();
      data_.reset(::operator new(count * sizeof(T), kAlignment));
      size_bytes_ = count * sizeof(T);
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<void, Free> data_;
  size_t size_bytes_ = 0;
};

}  // namespace ane
