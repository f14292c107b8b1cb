/* Misuses jax_ane.h in every way that must give an error. Its argument is the MIL of docs/bridge.md. */
#include <jax_ane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                   \
  if (!(condition)) {                                                                        \
    fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #condition, jax_ane_error()); \
    exit(1);                                                                                 \
  }
#define OK(call) REQUIRE((call) == JAX_ANE_OK)
#define REFUSED(call, text) REQUIRE((call) == JAX_ANE_MISTAKE && strstr(jax_ane_error(), text))

enum { kOne = 0x3c00, kTwo = 0x4000 }; /* In float16. */

static jax_ane_handle leftover;

/* Registered first, so it runs after the library has closed. */
static void CallDuringExit(void) {
  jax_ane_view view;
  if (jax_ane_new_view(leftover, &view) != JAX_ANE_FAILURE || jax_ane_release(leftover) != JAX_ANE_OK)
    abort();
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2 && atexit(CallDuringExit) == 0);
  const char* device;
  OK(jax_ane_device(&device));
  puts(device);

  const uint16_t gain[3] = {kTwo, kTwo, kTwo};
  jax_ane_blob blob = {{"fp16", 1, {3}}, gain, 4};
  uint64_t offset;
  void* weights;
  size_t size;
  REFUSED(jax_ane_pack_weights(&blob, 1, &offset, &weights, &size), "cannot hold 4 bytes");
  blob.size_bytes = sizeof gain;
  OK(jax_ane_pack_weights(&blob, 1, &offset, &weights, &size));

  jax_ane_handle program, other;
  REFUSED(jax_ane_compile("program(1.3) {", NULL, 0, &program), "line 1");
  REFUSED(jax_ane_compile(NULL, NULL, 0, &program), "`text` is NULL");
  REFUSED(jax_ane_compile(argv[1], NULL, size, &program), "`weights` is NULL");
  REFUSED(jax_ane_compile(argv[1], weights, size - 1, &program), "outside the blob file");
  REQUIRE(program == 0);
  OK(jax_ane_compile(argv[1], weights, size, &program));
  OK(jax_ane_compile(argv[1], weights, size, &other));
  free(weights);

  jax_ane_type type;
  jax_ane_binding x = {"x", 0}, y = {"y", 0}, small = {"x", 0};
  REFUSED(jax_ane_type_of(program, "z", &type), "`z`");
  OK(jax_ane_type_of(program, "y", &type));
  REFUSED(jax_ane_new_surface(&(jax_ane_type){"half", 1, {3}}, &leftover), "unknown dtype");
  REFUSED(jax_ane_new_surface(&(jax_ane_type){"fp16", 6, {3}}, &leftover), "rank");
  REFUSED(jax_ane_new_surface(&(jax_ane_type){"fp16", 1, {-3}}, &leftover), "-3");
  OK(jax_ane_new_surface(&type, &x.surface));
  OK(jax_ane_new_surface(&type, &y.surface));
  OK(jax_ane_new_surface(&(jax_ane_type){"fp16", 1, {3}}, &small.surface));
  leftover = small.surface;

  uint16_t values[7] = {kOne, kOne, kOne, kOne, kOne, kOne};
  REFUSED(jax_ane_write(x.surface, values, 14), "12 bytes, not 14");
  REFUSED(jax_ane_read(x.surface, values, 10), "12 bytes, not 10");
  REFUSED(jax_ane_write(program, values, 12), "another kind");
  OK(jax_ane_write(x.surface, values, 12));
  REFUSED(jax_ane_evaluate(program, &small, 1, &y, 1), "its surface holds a tensor<fp16, [3]>");
  REFUSED(jax_ane_evaluate(program, NULL, 0, &y, 1), "`x` needs a surface");
  REFUSED(jax_ane_evaluate(program, NULL, 1, &y, 1), "`inputs` is NULL");
  REFUSED(jax_ane_evaluate(program, (jax_ane_binding[]){x, x}, 2, &y, 1), "given twice");
  REFUSED(jax_ane_evaluate(12345, &x, 1, &y, 1), "never made");

  jax_ane_view view;
  OK(jax_ane_new_view(y.surface, &view));
  OK(jax_ane_evaluate(program, &x, 1, &y, 1));
  OK(jax_ane_release(program));
  OK(jax_ane_release(y.surface));
  REFUSED(jax_ane_release(program), "released already");
  REFUSED(jax_ane_evaluate(program, &x, 1, &y, 1), "the program has been released");
  REFUSED(jax_ane_evaluate(other, &x, 1, &y, 1), "`y` has been released");
  /* This would take the view's memory, and clear it, if that were free. */
  OK(jax_ane_new_surface(&type, &y.surface));
  REQUIRE(view.rows == 2 && view.row_bytes == 6 && view.stride_bytes == 64);
  REQUIRE(((uint16_t*)view.data)[0] == kTwo && ((uint16_t*)view.data)[34] == kTwo);
  return 0; /* A program, a view and three surfaces are left for the library to release. */
}
