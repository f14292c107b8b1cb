# Configure the repository's root with -DJAX_ANE_NATIVE_TESTS=ON. `.ci/run address thread arm` builds and runs these.
file(GLOB TEST_SOURCES CONFIGURE_DEPENDS *_test.cc)
add_executable(native_tests main.cc recording.cc ${TEST_SOURCES})
set_target_properties(native_tests PROPERTIES POSITION_INDEPENDENT_CODE OFF UNITY_BUILD ON)
target_compile_options(native_tests PRIVATE -fPIC)  # As the core, whose precompiled headers it shares.
target_link_libraries(native_tests PRIVATE jax_ane_core)

add_library(plain_blas MODULE plain_blas.cc)
target_compile_options(plain_blas PRIVATE -O2)
add_dependencies(native_tests plain_blas)
set_source_files_properties(recording.cc PROPERTIES COMPILE_DEFINITIONS PLAIN_BLAS="$<TARGET_FILE:plain_blas>")

# Unoptimized builds spend most of their time in the standard headers.
target_precompile_headers(jax_ane_core PRIVATE <algorithm> <atomic> <chrono> <cmath> <filesystem> <functional> <map>
  <memory> <mutex> <optional> <random> <set> <span> <string> <thread> <variant> <vector>)
target_precompile_headers(native_tests REUSE_FROM jax_ane_core)

# Another processor should run the vector code as a compiler optimizes it.
if(CMAKE_CROSSCOMPILING)
  file(GLOB NUMERIC_SOURCES ${PROJECT_SOURCE_DIR}/cc/base/*.cc ${PROJECT_SOURCE_DIR}/cc/emulator/kernels.cc)
  set_source_files_properties(${NUMERIC_SOURCES} TARGET_DIRECTORY jax_ane_core
    PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
endif()
