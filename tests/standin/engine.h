// The stand-in's "hardware": a private copy of the emulator, behind a C interface that throws nothing.
// Functions that can fail return null, or a reason that stays valid until this thread's next call.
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

enum EngineSide { kEngineInputs, kEngineOutputs };

typedef struct {
  const char* name;
  long batches, depth, channels, height, width, row_bytes, size_bytes;
} EnginePort;

const char* engine_compile(EngineSource source);
const char* engine_load(EngineSource source, EngineProgram** program);
void engine_unload(EngineProgram* program);

// Ports are sorted by name.
size_t engine_port_count(const EngineProgram* program, enum EngineSide side);
EnginePort engine_port(const EngineProgram* program, enum EngineSide side, size_t index);
const char* engine_evaluate(EngineProgram* program, void* const* inputs, void* const* outputs);

#ifdef __cplusplus
}
#endif
