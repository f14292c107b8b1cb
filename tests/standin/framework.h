// AppleNeuralEngine's classes. They refuse whatever the real ones are reported to refuse.
#include "control.h"
#include "surface.h"

// Counted in `live_objects`.
@interface StandinObject : NSObject
@end

@interface _ANEInMemoryModelDescriptor : StandinObject {
 @public
  NSData *text, *blobs;  // `blobs` is nil without a weight file.
  NSUInteger weight_files;
}
@end

@interface _ANEIOSurfaceObject : StandinObject {
 @public
  StandinSurface* surface;
}
@end

@interface _ANERequest : StandinObject {
 @public
  NSArray *surfaces[2], *indices[2];  // By EngineSide.
}
@end

// Raises NSInvalidArgumentException, as a message to an object of the wrong class would.
void RequireClass(id object, Class expected, const char* what);
