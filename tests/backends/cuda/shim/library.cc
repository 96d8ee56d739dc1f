// The product's two sources, unchanged, with this folder's headers standing in for CUDA's.
#include "launch.cu"
#include "binding.cc"
