// Requests are built once for each program and set of surfaces.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "apple/objc.h"

namespace ane::apple {

// Thread-safe. A request retains its surfaces and an address may be used again, so whatever appears in a key
// must call Forget as it is destroyed.
class RequestCache {
 public:
  using Key = std::vector<const void*>;

  // Call it inside ObjC::Run. The result is the caller's own reference, which eviction cannot take away.
  template <class Build>
  ObjC::Ref Get(const ObjC& objc, const Key& key, Build build) {
    std::lock_guard lock(mutex_);
    auto entry = entries_.find(key);
    if (entry == entries_.end()) {
      ObjC::Ref request = objc.Retain(build());
      if (entries_.size() == kCapacity) EvictOldest();
      entry = entries_.emplace(key, Entry{std::move(request), 0}).first;
    }
    entry->second.last_use = ++clock_;
    return objc.Retain(entry->second.request.get());
  }

  void Forget(const void* part) noexcept {
    std::lock_guard lock(mutex_);
    std::erase_if(entries_, [&](const auto& entry) {
      return std::find(entry.first.begin(), entry.first.end(), part) != entry.first.end();
    });
  }

 private:
  // Several times the calls in one training step of a 28-layer model.
  static constexpr size_t kCapacity = 512;

  struct Entry {
    ObjC::Ref request;
    uint64_t last_use;
  };

  void EvictOldest() {
    entries_.erase(std::min_element(entries_.begin(), entries_.end(), [](const auto& a, const auto& b) {
      return a.second.last_use < b.second.last_use;
    }));
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace ane::apple
