#import <Foundation/Foundation.h>

typedef struct __IOSurface* IOSurfaceRef;

// What an IOSurfaceRef points to.
@interface StandinSurface : NSObject {
 @public
  void* bytes;
  size_t size;
  long read_locks, write_locks;
}
@end
