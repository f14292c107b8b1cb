// Memory that the host shares with the Neural Engine.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "apple/objc.h"
#include "device/device.h"

namespace ane::apple {

struct OpaqueIOSurface;
using IOSurfaceRef = OpaqueIOSurface*;
template <>
inline constexpr const char* kEncoding<IOSurfaceRef> = "^{__IOSurface}";

struct IOSurfaceApi {
  explicit IOSurfaceApi(const std::string& root);

  IOSurfaceRef (*create)(Id properties);
  size_t (*get_alloc_size)(IOSurfaceRef);
  void* (*get_base_address)(IOSurfaceRef);
  int (*lock)(IOSurfaceRef, uint32_t options, uint32_t* seed);
  int (*unlock)(IOSurfaceRef, uint32_t options, uint32_t* seed);
  void (*release)(const void*);
};

class IOSurface : public Surface {
 public:
  // Call it inside ObjC::Run. Throws std::runtime_error.
  IOSurface(const ObjC& objc, const IOSurfaceApi& api, size_t size_bytes);

  size_t size_bytes() const override { return size_bytes_; }
  void* Lock(Access access) override;
  void Unlock(Access access) noexcept override;

  IOSurfaceRef ref() const { return ref_.get(); }

 private:
  const IOSurfaceApi api_;
  size_t size_bytes_;
  std::unique_ptr<OpaqueIOSurface, void (*)(const void*)> ref_;
};

}  // namespace ane::apple
