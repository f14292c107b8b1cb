// AppleNeuralEngine, apart from the model.
#include "framework.h"

void RequireClass(id object, Class expected, const char* what) {
  if ([object isKindOfClass:expected]) return;
  [NSException raise:NSInvalidArgumentException
              format:@"%s is a %@, not a %@", what, [object class], expected];
}

static NSArray* CopyArrayOf(Class expected, NSArray* array, const char* what) {
  RequireClass(array, [NSArray class], what);
  for (id item in array) RequireClass(item, expected, what);
  return [array copy];
}

@implementation StandinObject
- (id)init {
  standin_add("live_objects", 1);
  return [super init];
}

- (void)dealloc {
  standin_add("live_objects", -1);
  [super dealloc];
}
@end

@interface _ANEDeviceInfo : NSObject
@end

@implementation _ANEDeviceInfo
+ (BOOL)hasANE {
  return !standin_setting("no_engine");
}
@end

@implementation _ANEInMemoryModelDescriptor
+ (id)modelWithMILText:(NSData*)mil weights:(NSDictionary*)weights optionsPlist:(id)options {
  if (!mil || !weights) return nil;
  RequireClass(mil, [NSData class], "the text");
  RequireClass(weights, [NSDictionary class], "the weights");
  if (options) RequireClass(options, [NSData class], "the options");
  for (id file in [weights allValues]) {
    RequireClass(file, [NSDictionary class], "a weight file");
    RequireClass([file objectForKey:@"offset"], [NSNumber class], "a weight file's offset");
    RequireClass([file objectForKey:@"data"], [NSData class], "a weight file's data");
  }
  _ANEInMemoryModelDescriptor* descriptor = [[self new] autorelease];
  descriptor->text = [mil copy];
  descriptor->blobs = [[[weights objectForKey:@"@model_path/weights/weight.bin"] objectForKey:@"data"] copy];
  descriptor->weight_files = [weights count];
  return descriptor;
}

- (void)dealloc {
  [text release];
  [blobs release];
  [super dealloc];
}
@end

@implementation _ANEIOSurfaceObject
+ (id)objectWithIOSurface:(IOSurfaceRef)reference {
  RequireClass((id)reference, [StandinSurface class], "the surface");
  _ANEIOSurfaceObject* object = [[self new] autorelease];
  standin_add("wrappers", 1);
  object->surface = [(id)reference retain];
  return object;
}

- (void)dealloc {
  [surface release];
  [super dealloc];
}
@end

@implementation _ANERequest
+ (id)requestWithInputs:(NSArray*)inputs
           inputIndices:(NSArray*)inputIndices
                outputs:(NSArray*)outputs
          outputIndices:(NSArray*)outputIndices
          weightsBuffer:(id)weights
              perfStats:(id)statistics
         procedureIndex:(NSNumber*)procedure {
  RequireClass(procedure, [NSNumber class], "the procedure index");
  if (weights || statistics || [procedure intValue] != 0) return nil;
  _ANERequest* request = [[self new] autorelease];
  request->surfaces[0] = CopyArrayOf([_ANEIOSurfaceObject class], inputs, "an input");
  request->surfaces[1] = CopyArrayOf([_ANEIOSurfaceObject class], outputs, "an output");
  request->indices[0] = CopyArrayOf([NSNumber class], inputIndices, "an input index");
  request->indices[1] = CopyArrayOf([NSNumber class], outputIndices, "an output index");
  standin_add("requests", 1);
  return request;
}

- (void)dealloc {
  for (int side = 0; side < 2; ++side) {
    [surfaces[side] release];
    [indices[side] release];
  }
  [super dealloc];
}
@end
