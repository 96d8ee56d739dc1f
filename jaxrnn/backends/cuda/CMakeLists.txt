# nvcc is called directly, and allowed to fail. With CUDA enabled as a language, a toolkit that is
# too old, or at odds with the host compiler, would fail the build and so cost the CPU kernels too.
set(library "${CMAKE_CURRENT_BINARY_DIR}/cuda.so")
file(GLOB sources *.cc *.cu *.cuh *.h)
add_custom_command(
  OUTPUT "${library}"
  DEPENDS ${sources}
  COMMAND "${CMAKE_COMMAND}" -E rm -f "${library}"
  COMMAND "${CMAKE_CUDA_COMPILER}" --options-file nvcc.options -isystem "${JAXLIB}/include"
          launch.cu binding.cc -o "${library}"
          || "${CMAKE_COMMAND}" -E echo "nvcc failed, so jaxrnn is built without its CUDA kernels"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  VERBATIM)
add_custom_target(cuda ALL DEPENDS "${library}")
install(PROGRAMS "${library}" DESTINATION jaxrnn/backends/lib OPTIONAL)
