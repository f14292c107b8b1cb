// Foundation is GNUstep's, apart from this: as on a Mac, it follows TMPDIR and ends with a slash.
#import <Foundation/Foundation.h>

NSString* NSTemporaryDirectory(void) { return [NSString stringWithFormat:@"%s/", getenv("TMPDIR")]; }
