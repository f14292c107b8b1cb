// The stand-in's "hardware", which both routes share: a private copy of the emulator and the faults of the
// engine and its compiler service, behind a C interface that throws nothing.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct EngineProgram EngineProgram;

typedef struct {
  const char *mil, *weights;
  size_t mil_size, weights_size;
} EngineSource;

// An error as Apple's libraries are reported to word it. `text` is null on success, and `cause` is optional,
// as is the `root` beneath that. All stay valid until this thread's next call.
typedef struct {
  const char* domain;
  long code;
  const char *text, *cause;
  long root_code;
  const char* root;
} EngineError;

enum EngineSide { kEngineInputs, kEngineOutputs };

typedef struct {
  const char* name;
  long batches, depth, channels, height, width, rows, element_bytes;
  long row_bytes;  // In a surface.
} EnginePort;

typedef struct {
  void* data;
  size_t size_bytes, row_bytes;
} EngineMemory;

// The error "status=0x...: text".
EngineError engine_status(int status, const char* text);

EngineError engine_compile(EngineSource source);
EngineError engine_load(EngineSource source, EngineProgram** program);
void engine_unload(EngineProgram* program);

// Ports are sorted by name.
size_t engine_port_count(const EngineProgram* program, enum EngineSide side);
EnginePort engine_port(const EngineProgram* program, enum EngineSide side, size_t index);
EngineError engine_evaluate(EngineProgram* program, const EngineMemory* inputs, const EngineMemory* outputs);

#ifdef __cplusplus
}
#endif
