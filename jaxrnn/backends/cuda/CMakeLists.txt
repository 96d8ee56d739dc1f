# Only the launcher is built here, and it needs no part of CUDA. NVRTC compiles the kernels when
# they are first needed.
add_library(cuda_launch MODULE launch.cc)
target_compile_options(cuda_launch PRIVATE -O1)
target_link_libraries(cuda_launch PRIVATE xla_ffi ${CMAKE_DL_LIBS})
install(TARGETS cuda_launch DESTINATION jaxrnn/backends/lib)
