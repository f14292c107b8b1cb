cmake_minimum_required(VERSION 3.18)
project(jax_ane LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# Everything but cc/python is plain C++ that knows neither Python nor XLA.
file(GLOB_RECURSE CORE_SOURCES CONFIGURE_DEPENDS cc/*.cc)
list(FILTER CORE_SOURCES EXCLUDE REGEX "/cc/python/[^/]*$")
add_library(jax_ane_core STATIC ${CORE_SOURCES})
target_include_directories(jax_ane_core PUBLIC cc)
# GCC 12 reports overlapping copies in sound std::string code (its bug 105329).
target_compile_options(jax_ane_core PRIVATE -Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
target_link_libraries(jax_ane_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS cc/python/*.cc)
nanobind_add_module(_native ${BINDING_SOURCES})
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_native PRIVATE jax_ane_core)
install(TARGETS _native LIBRARY DESTINATION jax_ane)
