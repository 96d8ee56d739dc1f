cmake_minimum_required(VERSION 3.18)
project(jaxrnn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_SHARED_MODULE_PREFIX "")

# The libraries are loaded with ctypes, so they need XLA's headers and nothing of Python's.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(Threads REQUIRED)
add_library(xla_ffi INTERFACE)
target_include_directories(xla_ffi SYSTEM INTERFACE "${JAXLIB}/include")
target_link_libraries(xla_ffi INTERFACE Threads::Threads)

add_subdirectory(cpu)
add_subdirectory(cuda)
