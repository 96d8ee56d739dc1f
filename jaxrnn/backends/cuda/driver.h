// The part of CUDA's driver that the launcher calls. It is declared here and loaded at run time,
// so that neither the build nor an import needs CUDA. A test compares it with CUDA's own header.
#pragma once

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace jaxrnn::cuda {

using Status = int;  // 0 is success

constexpr int kProcessors = 16, kMajor = 75, kMinor = 76, kSharedBytes = 97;  // of a device
constexpr int kMostDynamicSharedBytes = 8;                                    // of a function

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  CUstream_st* stream;
  void* attributes;
  unsigned attribute_count;
};

// Each function's symbol, and the types of its parameters.
#define JAXRNN_DRIVER_FUNCTIONS(F)                                                          \
  F(cuInit, unsigned)                                                                       \
  F(cuGetErrorString, Status, const char**)                                                 \
  F(cuDeviceGet, int*, int)                                                                 \
  F(cuDeviceGetAttribute, int*, int, int)                                                   \
  F(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                              \
  F(cuStreamGetCtx, CUstream_st*, CUctx_st**)                                               \
  F(cuCtxPushCurrent_v2, CUctx_st*)                                                         \
  F(cuCtxPopCurrent_v2, CUctx_st**)                                                         \
  F(cuModuleLoadData, CUmod_st**, const void*)                                              \
  F(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                               \
  F(cuFuncSetAttribute, CUfunc_st*, int, int)                                               \
  F(cuOccupancyMaxPotentialClusterSize, int*, CUfunc_st*, const LaunchConfig*)              \
  F(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, CUstream_st*, void**, void**)

}  // namespace jaxrnn::cuda
