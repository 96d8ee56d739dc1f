// How a tile of rows is spread over threads, and its product with the weights held on chip.
//
// One cluster of blocks runs a tile of kRows rows through all their steps, and waits for no other.
// Each block owns a slice of the units, and keeps the weights that produce them in shared memory.
// Each thread owns one unit of one row, and keeps its state in registers.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include "problem.h"

extern __shared__ float4 block_memory[];

namespace jaxrnn::gpu {

// A weight read from shared memory serves this many rows, which matches the rate at which an SM
// reads it to the rate at which it multiplies.
constexpr int kRows = 4;
constexpr int kMostThreads = 512;

struct BFloat16 { std::uint16_t bits; };

__device__ __forceinline__ float widen(float v) { return v; }
__device__ __forceinline__ float widen(BFloat16 v) { return __uint_as_float(unsigned{v.bits} << 16); }

__device__ __forceinline__ void narrow(float v, float& to) { to = v; }
__device__ __forceinline__ void narrow(float v, BFloat16& to) {  // to nearest, ties to even
  const unsigned bits = __float_as_uint(v);
  to.bits = v != v ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct alignas(16) Rows { float row[kRows]; };

// The division of a layer's units, and of each block's shared memory, in order:
//   operands  Rows  [buffers, operands, units]   what the cluster multiplies
//   partials  float [kRows, sums, kRows, slice]  each part of the depth's share of a product
//   weights   T     [units, slice, blocks]
struct Layout {
  int cluster, slice;
  int second_buffer, operand_rows, partial_floats;
  std::size_t bytes;
};

inline Layout lay_out(const CellShape& shape, int units, int cluster, bool backward, bool bfloat16) {
  Layout layout{cluster, (units + cluster - 1) / cluster, 0, 0, 0, 0};
  // A block can be one product ahead of another and no more, so a cluster alternates between two
  // buffers. Within one block, the barrier before the partials are summed frees the only one.
  const int buffer = (backward ? shape.blocks : 1) * units;
  layout.second_buffer = cluster > 1 ? buffer : 0;
  layout.operand_rows = layout.second_buffer + buffer;
  layout.partial_floats = kRows * (backward ? 1 : shape.blocks) * kRows * layout.slice;
  layout.bytes = sizeof(Rows) * layout.operand_rows + sizeof(float) * layout.partial_floats +
                 std::size_t(bfloat16 ? 2 : 4) * units * layout.slice * shape.blocks;
  return layout;
}

template <class Cell, class T, bool kBackward>
class Tile {
 public:
  static constexpr int kBlocks = Cell::kShape.blocks;

  int unit;
  Index member, row;  // `row` counts through all members
  bool owns;          // false in the threads that a ragged last tile or last slice has to spare
  int length;         // of this thread's row; 0 in a spare thread
  int longest;        // in the tile, so the same in all threads of the cluster

  __device__ __forceinline__ Tile(const Problem& p, const Direction& d, const Layout& layout)
      : layout_(layout), units_(p.units), lane_(threadIdx.x % layout.slice), part_(threadIdx.x / layout.slice) {
    const Index tiles = (p.batch + kRows - 1) / kRows, tile = blockIdx.x / layout.cluster;
    const Index first = tile % tiles * kRows;
    member = tile / tiles;
    row = member * p.batch + first + part_;
    unit = blockIdx.x % layout.cluster * layout.slice + lane_;
    owns = first + part_ < p.batch && unit < units_;
    length = longest = 0;
    for (int r = 0; r < kRows && first + r < p.batch; ++r) {
      const int given = p.lengths ? p.lengths[member * p.batch + first + r] : p.time;
      const int steps = given < p.time ? given : p.time;
      if (steps > longest) longest = steps;
      if (owns && r == part_) length = steps;
    }
    load(d.weights + member * units_ * kBlocks * units_);
    synchronize();  // a block's memory may be written only once that block is known to run
  }

  // Forward, multiplies the one operand `in[0]` by kCount gate blocks from kFirst on, and gives
  // each its `out`. Backward, multiplies an operand for each of those blocks by its transpose, and
  // sums them in `out[0]`. Every thread of the cluster must call it. `meanwhile` starts the loads
  // that the product is to hide; any earlier, the cluster's barrier would wait for them.
  template <int kFirst, int kCount, class Meanwhile>
  __device__ __forceinline__ void multiply(const float* in, float* out, Meanwhile meanwhile) {
    constexpr int kOperands = kBackward ? kCount : 1, kSums = kBackward ? 1 : kCount;
    Rows* operand = operands() + (flipped_ ? layout_.second_buffer : 0);
    flipped_ = !flipped_;
    for (int block = 0; unit < units_ && block < layout_.cluster; ++block) {
      Rows* theirs = in_block(operand, block);
#pragma unroll
      for (int g = 0; g < kOperands; ++g) theirs[g * units_ + unit].row[part_] = in[g];
    }
    synchronize();
    meanwhile();

    // Here the kRows threads of a unit split the depth among them, and each serves all rows.
    float sums[kSums][kRows] = {};
#pragma unroll 4
    for (int k = part_; k < units_; k += kRows) {
      const Gates w = weights()[k * layout_.slice + lane_];
#pragma unroll
      for (int g = 0; g < kCount; ++g) {
        const Rows v = operand[kBackward ? g * units_ + k : k];
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[kBackward ? 0 : g][r] += v.row[r] * widen(w.block[kFirst + g]);
      }
    }
#pragma unroll
    for (int g = 0; g < kSums; ++g) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) partial(part_, g, r) = sums[g][r];
    }
    __syncthreads();
#pragma unroll
    for (int g = 0; g < kSums; ++g) {
      out[g] = 0;
#pragma unroll
      for (int part = 0; part < kRows; ++part) out[g] += partial(part, g, part_);
    }
  }

 private:
  struct alignas(kBlocks == 4 ? 4 * sizeof(T) : sizeof(T)) Gates { T block[kBlocks]; };

  __device__ __forceinline__ Rows* operands() const { return reinterpret_cast<Rows*>(block_memory); }
  __device__ __forceinline__ float* partials() const {
    return reinterpret_cast<float*>(operands() + layout_.operand_rows);
  }
  __device__ __forceinline__ Gates* weights() const {
    return reinterpret_cast<Gates*>(partials() + layout_.partial_floats);
  }
  __device__ __forceinline__ float& partial(int part, int g, int r) const {
    return partials()[((part * (kBackward ? 1 : kBlocks) + g) * kRows + r) * layout_.slice + lane_];
  }

  // Each thread loads the weights that it alone will read.
  __device__ __forceinline__ void load(const float* matrix) const {
    for (int k = part_; k < units_; k += kRows) {
      const int from = kBackward ? unit : k, to = kBackward ? k : unit;
#pragma unroll
      for (int g = 0; g < kBlocks; ++g) {
        const float w = unit < units_ ? matrix[(from * kBlocks + g) * units_ + to] : 0;
        narrow(w, weights()[k * layout_.slice + lane_].block[g]);
      }
    }
  }

  // Clusters came with sm_90; launch.cu asks for none in code compiled for less.
  __device__ __forceinline__ Rows* in_block(Rows* own, int block) const {
#if __CUDA_ARCH__ >= 900
    if (layout_.cluster > 1) return cooperative_groups::this_cluster().map_shared_rank(own, block);
#endif
    return own;
  }

  __device__ __forceinline__ void synchronize() const {
#if __CUDA_ARCH__ >= 900
    if (layout_.cluster > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  const Layout layout_;
  const int units_, lane_, part_;
  bool flipped_ = false;
};

}  // namespace jaxrnn::gpu
