/* Runs MIL programs on Apple's Neural Engine, or on its emulator. docs/bridge.md is the manual.
 *
 * The device opens on first use, as the JAX_ANE_* environment variables say, and closes at exit. Every call
 * is thread-safe and returns a status; after a failure, jax_ane_error() says why.
 */
#ifndef JAX_ANE_H_
#define JAX_ANE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  JAX_ANE_OK = 0,
  JAX_ANE_MISTAKE = 1, /* Bad MIL, a wrong size or name, a released handle, a null pointer. */
  JAX_ANE_FAILURE = 2  /* The device or the system failed. */
} jax_ane_status;

/* Names a program, a surface or a view. Never 0, and never used twice. */
typedef uint64_t jax_ane_handle;

typedef struct {
  const char* dtype; /* As MIL spells it: "fp16", "int8" and so on. */
  size_t rank;
  int64_t shape[5];
} jax_ane_type;

typedef struct {
  const char* name; /* Of an input or an output, as in the text. */
  jax_ane_handle surface;
} jax_ane_binding;

/* A row is one run of the last axis. Row i starts at (char*)data + i * stride_bytes. */
typedef struct {
  jax_ane_handle handle;
  void* data;
  size_t rows, row_bytes, stride_bytes;
} jax_ane_view;

typedef struct {
  jax_ane_type type;
  const void* data; /* Dense and row-major. */
  size_t size_bytes;
} jax_ane_blob;

/* The reason for this thread's latest failure. It is valid until the next one. */
const char* jax_ane_error(void);

/* Sets `name` to "ane" or "emulator". */
jax_ane_status jax_ane_device(const char** name);

/* Makes a blob file, which the caller passes to free(), and writes each blob's `offset` for BLOBFILE. */
jax_ane_status jax_ane_pack_weights(const jax_ane_blob* blobs, size_t count, uint64_t* offsets, void** file,
                                    size_t* file_bytes);

/* Checks, compiles and loads MIL text. `weights` is the blob file, or NULL. Both are copied. */
jax_ane_status jax_ane_compile(const char* text, const void* weights, size_t weights_bytes,
                               jax_ane_handle* program);

/* The type of an input or an output. */
jax_ane_status jax_ane_type_of(jax_ane_handle program, const char* name, jax_ane_type* type);

/* Runs the program and waits for it. Each name needs a surface of exactly its type, and each output its own.
 */
jax_ane_status jax_ane_evaluate(jax_ane_handle program, const jax_ane_binding* inputs, size_t input_count,
                                const jax_ane_binding* outputs, size_t output_count);

/* A tensor of zeros in memory that the host and the device share. It belongs to no program. */
jax_ane_status jax_ane_new_surface(const jax_ane_type* type, jax_ane_handle* surface);

/* These copy a whole tensor from or to dense row-major memory of exactly its size. */
jax_ane_status jax_ane_write(jax_ane_handle surface, const void* data, size_t size_bytes);
jax_ane_status jax_ane_read(jax_ane_handle surface, void* data, size_t size_bytes);

/* The surface's own memory. It follows later evaluations, and is valid until `view->handle` is released or
 * the process exits, even if the surface is released first. Leave it alone during an evaluation with it. */
jax_ane_status jax_ane_new_view(jax_ane_handle surface, jax_ane_view* view);

/* Releases a program, a surface or a view. Releasing 0 does nothing. */
jax_ane_status jax_ane_release(jax_ane_handle handle);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* JAX_ANE_H_ */
