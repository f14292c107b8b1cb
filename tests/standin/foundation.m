// Foundation is GNUstep's, apart from this: as on a Mac, it follows TMPDIR and ends with a slash.
#import <Foundation/Foundation.h>

#include "control.h"

NSString* NSTemporaryDirectory(void) { return [NSString stringWithFormat:@"%s/", getenv("TMPDIR")]; }

void standin_raise(const char* fault) {
  if (standin_fault(fault)) [NSException raise:NSInternalInconsistencyException format:@"injected %s", fault];
}
