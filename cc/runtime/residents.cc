#include "runtime/residents.h"

namespace ane {

void Residents::Pin(const void* address) {
  std::lock_guard lock(mutex_);
  std::shared_ptr<Entry>& entry = entries_[address];
  if (!entry) entry = std::make_shared<Entry>();
  ++entry->pins;
}

void Residents::Unpin(const void* address) {
  std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  if (found != entries_.end() && --found->second->pins == 0) entries_.erase(found);
}

std::shared_ptr<Residents::Entry> Residents::Find(const void* address) {
  std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  return found == entries_.end() ? nullptr : found->second;
}

size_t Residents::StagedBytes(const void* address) {
  const std::shared_ptr<Entry> entry = Find(address);
  if (!entry) return 0;
  std::lock_guard lock(entry->mutex);
  size_t size_bytes = 0;
  for (const auto& [type, staged] : entry->staged) size_bytes += LayoutBytes(staged->layout, Format::kHalf);
  return size_bytes;
}

SharedWeight Residents::Get(const Array& weight, const Layout& layout,
                            const std::function<SharedWeight()>& stage) {
  const std::shared_ptr<Entry> entry = Find(weight.data);
  if (!entry) return stage();
  std::lock_guard lock(entry->mutex);
  // XLA may hand over the same memory as another type.
  for (const auto& [type, staged] : entry->staged) {
    if (type == weight.type && staged->layout == layout) return staged;
  }
  return entry->staged.emplace_back(weight.type, stage()).second;
}

}  // namespace ane
