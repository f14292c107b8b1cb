// IOSurface.
#include "surface.h"

#include "control.h"

enum { kReadOnly = 1, kBadArgument = 0xe00002c2, kPageBytes = 16384 };

@implementation StandinSurface
- (void)dealloc {
  if (read_locks || write_locks) standin_violation("a locked surface was freed");
  standin_add("live_surfaces", -1);
  standin_add("live_surface_bytes", -(long)size);
  free(bytes);
  [super dealloc];
}
@end

static long long Field(NSDictionary* properties, NSString* key) {
  id value = [properties objectForKey:key];
  return [value isKindOfClass:[NSNumber class]] ? [value longLongValue] : -1;
}

IOSurfaceRef IOSurfaceCreate(NSDictionary* properties) {
  if (standin_fault("fail_surface") || ![properties isKindOfClass:[NSDictionary class]]) return NULL;
  const long long width = Field(properties, @"IOSurfaceWidth");
  const long long height = Field(properties, @"IOSurfaceHeight");
  const long long element = Field(properties, @"IOSurfaceBytesPerElement");
  const long long row = Field(properties, @"IOSurfaceBytesPerRow");
  const long long size = Field(properties, @"IOSurfaceAllocSize");
  if (width < 1 || height < 1 || element < 1 || row < width * element || size < row * height ||
      Field(properties, @"IOSurfacePixelFormat") != 0) {
    return NULL;
  }
  void* bytes;
  if (posix_memalign(&bytes, kPageBytes, size) != 0) return NULL;
  StandinSurface* surface = [StandinSurface new];
  surface->bytes = memset(bytes, 0x7e, size);  // NaN in float16, for whoever relies on the contents.
  surface->size = size;
  standin_add("live_surfaces", 1);
  standin_add("live_surface_bytes", size);
  return (IOSurfaceRef)surface;
}

size_t IOSurfaceGetAllocSize(StandinSurface* surface) { return surface->size; }

void* IOSurfaceGetBaseAddress(StandinSurface* surface) { return surface->bytes; }

static long* Locks(StandinSurface* surface, uint32_t options) {
  return options & kReadOnly ? &surface->read_locks : &surface->write_locks;
}

int IOSurfaceLock(StandinSurface* surface, uint32_t options, uint32_t* seed) {
  if (standin_fault("fail_lock")) return kBadArgument;
  __sync_add_and_fetch(Locks(surface, options), 1);
  return 0;
}

int IOSurfaceUnlock(StandinSurface* surface, uint32_t options, uint32_t* seed) {
  if (__sync_sub_and_fetch(Locks(surface, options), 1) >= 0) return 0;
  standin_violation("a surface was unlocked with options that it was not locked with");
  return kBadArgument;
}
