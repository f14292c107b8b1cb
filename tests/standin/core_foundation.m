// CoreFoundation.
#import <Foundation/Foundation.h>

#include "control.h"

void CFRelease(const void* object) {
  if (!object) standin_violation("CFRelease was given null");
  [(id)object release];
}
