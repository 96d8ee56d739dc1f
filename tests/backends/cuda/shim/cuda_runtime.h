// As much of CUDA as the kernels use, on the host: a thread per CUDA thread, with real barriers.
// It refuses the launches that a device would, and shared memory starts as NaN.
#pragma once

#include <barrier>
#include <bit>
#include <deque>
#include <map>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __shared__ thread_local
#define block_memory (*shim_memory)  // turns the kernels' array into this thread's pointer to one

struct alignas(16) float4 { unsigned bits[4]; };
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct Block {
  std::barrier<> barrier;
  std::vector<float4> memory;
  Block(int threads, std::size_t bytes) : barrier(threads), memory(bytes / 16 + 1, {~0u, ~0u, ~0u, ~0u}) {}
};
struct Cluster {
  std::barrier<> barrier;
  std::deque<Block> blocks;
};

thread_local dim3 threadIdx, blockIdx;
thread_local float4 (*shim_memory)[];
thread_local Block* shim_block;
thread_local Cluster* shim_cluster;

// The tests set the first two, which are an H100's, and read the last.
extern "C" {
int shim_shared_bytes = 232448, shim_major = 9, shim_last_cluster = 0;
}

inline void __syncthreads() { shim_block->barrier.arrive_and_wait(); }
inline float __uint_as_float(unsigned v) { return std::bit_cast<float>(v); }
inline unsigned __float_as_uint(float v) { return std::bit_cast<unsigned>(v); }

using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
using cudaStream_t = struct CUstream_st*;
enum {
  cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrComputeCapabilityMajor,
  cudaFuncAttributeMaxDynamicSharedMemorySize, cudaLaunchAttributeClusterDimension
};
struct cudaFuncAttributes { int ptxVersion; };
struct cudaLaunchAttribute { int id; struct { dim3 clusterDim; } val; };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

thread_local std::map<void*, std::size_t> shim_opted_in;  // bytes, by kernel

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == cudaDevAttrComputeCapabilityMajor ? shim_major : shim_shared_bytes, cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* to, auto) { return *to = {10 * shim_major}, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(auto kernel, int, int bytes) {
  if (bytes > shim_shared_bytes) return "invalid argument";
  return shim_opted_in[(void*)kernel] = bytes, cudaSuccess;
}

// Clusters run one after another, so a kernel in which one waits for another would never finish.
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, auto kernel, auto... arguments) {
  const unsigned size = config->numAttrs ? config->attrs->val.clusterDim.x : 1, threads = config->blockDim.x;
  const std::size_t bytes = config->dynamicSmemBytes;
  if (size > (shim_major >= 9 ? 8 : 1) || config->gridDim.x % size) return "invalid cluster size";
  if (!threads || threads > 512 || bytes > shim_opted_in[(void*)kernel]) return "too many resources";
  shim_last_cluster = size;
  for (unsigned y = 0; y < config->gridDim.y; ++y) {
    for (unsigned first = 0; first < config->gridDim.x; first += size) {
      Cluster cluster{std::barrier<>(size * threads), {}};
      for (unsigned b = 0; b < size; ++b) cluster.blocks.emplace_back(threads, bytes + 1024);
      std::vector<std::jthread> team;
      for (unsigned i = 0; i < size * threads; ++i) {
        team.emplace_back([&, i] {
          threadIdx = {i % threads}, blockIdx = {first + i / threads, y};
          shim_cluster = &cluster, shim_block = &cluster.blocks[i / threads];
          shim_memory = reinterpret_cast<float4(*)[]>(shim_block->memory.data());
          kernel(arguments...);
        });
      }
      team.clear();
      for (const Block& block : cluster.blocks) {
        const auto* memory = reinterpret_cast<const unsigned char*>(block.memory.data());
        for (std::size_t i = bytes; i < bytes + 1024; ++i) {
          if (memory[i] != 0xff) return "a write past the end of shared memory";
        }
      }
    }
  }
  return cudaSuccess;
}

// XLA's CPU runtime has no stream to give.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(auto&&...) { return Type{}; }
};
