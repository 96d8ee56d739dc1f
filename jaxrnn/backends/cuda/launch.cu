// Fits a call to the device, and launches it. All directions and members share the one launch.

#include <climits>
#include <optional>
#include <stdexcept>
#include <string>

#include "loops.cuh"

namespace jaxrnn::gpu {
namespace {

constexpr int kLargestCluster = 8;  // the most that every device with clusters allows

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Device {
  int shared_bytes, major;

  explicit Device(int ordinal) {
    check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal));
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal));
    if (major < 8) throw std::runtime_error("the GPU's compute capability is below 8.0");
  }

  // The smallest cluster that holds the weights, since each block more is another copy of h to send.
  std::optional<Layout> fit(const CellShape& shape, int units, bool backward, bool bfloat16) const {
    for (int cluster = 1; cluster <= (major >= 9 ? kLargestCluster : 1); cluster *= 2) {
      if (units > cluster * kMostThreads / kRows) continue;
      const Layout layout = lay_out(shape, units, cluster, backward, bfloat16);
      if (layout.bytes <= std::size_t(shared_bytes)) return layout;
    }
    return std::nullopt;
  }
};

template <class Cell>
void launch_cell(const Problem& p, cudaStream_t stream) {
  void (*const kernel)(Problem, Layout) =
      p.backward ? (p.bfloat16 ? &backward<Cell, BFloat16> : &backward<Cell, float>)
                 : (p.bfloat16 ? &forward<Cell, BFloat16> : &forward<Cell, float>);
  int ordinal;
  check(cudaGetDevice(&ordinal));
  const Device device(ordinal);
  const std::optional<Layout> layout = device.fit(Cell::kShape, p.units, p.backward, p.bfloat16);
  if (!layout) throw std::runtime_error("the recurrent weights do not fit in this GPU's shared memory");
  const Index blocks = p.members * ((p.batch + kRows - 1) / kRows) * layout->cluster;
  if (blocks > INT_MAX) throw std::runtime_error("the batch needs more blocks than a grid has");

  // Always the device's limit, so that concurrent calls of other sizes cannot lower it.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes));

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks, p.directions);
  config.blockDim = dim3(kRows * layout->slice);
  config.dynamicSmemBytes = layout->bytes;
  config.stream = stream;
  cudaLaunchAttribute cluster{};
  if (layout->cluster > 1) {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kernel));
    if (compiled.ptxVersion < 90) throw std::runtime_error("the kernels were compiled without clusters");
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = layout->cluster;
    cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
    config.attrs = &cluster, config.numAttrs = 1;
  }
  check(cudaLaunchKernelEx(&config, kernel, p, *layout));
}

}  // namespace

int most_units(int ordinal, const CellShape& shape, bool bfloat16) {
  const Device device(ordinal);
  int units = 0;
  while (device.fit(shape, units + 1, false, bfloat16) && device.fit(shape, units + 1, true, bfloat16)) ++units;
  return units;
}

void launch(std::string_view cell, const Problem& problem, CUstream_st* stream) {
  with_cell(cell, [&](auto kind) { launch_cell<decltype(kind)>(problem, stream); });
}

}  // namespace jaxrnn::gpu
