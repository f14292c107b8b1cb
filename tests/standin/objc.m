// libobjc: what Apple's runtime has and GNU's lacks, and faults in the lookup of classes and methods.
#define _GNU_SOURCE
#import <Foundation/Foundation.h>
#include <dlfcn.h>
#include <objc/message.h>
#include <objc/runtime.h>

#include "control.h"

typedef void* Word;

static __thread long pool_depth;
static id (*exception_preprocessor)(id);

static BOOL IsSetTo(const char* setting, const char* value) {
  const char* found = standin_setting(setting);
  return found && strcmp(found, value) == 0;
}

static void RequirePool(void) {
  if (pool_depth == 0) standin_violation("a message was sent outside an autorelease pool");
}

// Forwards up to seven integers or pointers. A method with fewer never looks at the rest.
Word objc_msgSend(id receiver, SEL selector, Word a, Word b, Word c, Word d, Word e, Word f, Word g) {
  typedef Word (*Implementation)(id, SEL, Word, Word, Word, Word, Word, Word, Word);
  RequirePool();
  if (!receiver) return NULL;
  return ((Implementation)objc_msg_lookup(receiver, selector))(receiver, selector, a, b, c, d, e, f, g);
}

id objc_retain(id object) {
  if (object) standin_add("live_references", 1);
  return [object retain];
}

void objc_release(id object) {
  RequirePool();
  if (object) standin_add("live_references", -1);
  [object release];
}

void* objc_autoreleasePoolPush(void) {
  ++pool_depth;
  standin_add("live_pools", 1);
  return [NSAutoreleasePool new];
}

void objc_autoreleasePoolPop(void* pool) {
  [(NSAutoreleasePool*)pool release];
  standin_add("live_pools", -1);
  --pool_depth;
}

static id Unchanged(id exception) { return exception; }

id (*objc_setExceptionPreprocessor(id (*preprocessor)(id)))(id) {
  id (*previous)(id) = exception_preprocessor ? exception_preprocessor : Unchanged;
  exception_preprocessor = preprocessor;
  return previous;
}

// The three functions below take the place of GNU's, which they then call.

void objc_exception_throw(id exception) {
  void (*next)(id) = dlsym(RTLD_NEXT, "objc_exception_throw");
  next(exception_preprocessor ? exception_preprocessor(exception) : exception);
  abort();
}

Class objc_getClass(const char* name) {
  Class (*next)(const char*) = dlsym(RTLD_NEXT, "objc_getClass");
  return IsSetTo("missing_class", name) ? Nil : next(name);
}

const char* method_getTypeEncoding(Method method) {
  const char* (*next)(Method) = dlsym(RTLD_NEXT, "method_getTypeEncoding");
  if (method && IsSetTo("changed_selector", sel_getName(method_getName(method)))) return "B40@0:8Q16@24^@32";
  return next(method);
}
