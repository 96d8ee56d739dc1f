// A call as the kernels see it, and the two functions that binding.cc needs of launch.cu.
//
// M members have B rows each, of T steps and H units; a cell has G gate blocks. All arrays are
// row-major. A null pointer is an input that is all zero (all true, for the mask), or a result
// that nothing reads. Results are written in full, with zeros at skipped steps.
#pragma once

#include <cstdint>
#include <string_view>

#include "pointwise.h"

struct CUstream_st;

namespace jaxrnn::gpu {

using Index = std::int64_t;

struct State { float *c, *h; };

struct Direction {
  bool reverse;
  const float* weights;  // [M, H, G H]
  const float* vectors;  // [M, CellShape::vectors, H]
  const bool* resets;    // [M, B, T]

  // Going backward, each of these holds its cotangent, and so flows the other way.
  State initial, reset;  // [M, B, H]
  float* gates;          // [M, B, T, G H], x W + b
  State final;           // [M, B, H]
  State every;           // [M, B, T, H]
  void* ys;              // [M, B, T, H], of the products' type

  // Written forward and read backward.
  float* entered;  // [M, B, T, H], h as it entered the step
  float* saved;    // [M, B, T, CellShape::saved H]

  // Written backward, for XLA to form the weights' gradients from.
  float* d_products;  // [M, B, T, G H], where it differs from the gates' cotangent
  float* emitted;     // [M, B, T, H], the operand of a second stage
  float* d_vectors;   // [M, B, CellShape::vectors H], summed over time
};

struct Problem {
  Index members, batch;
  int time, units, directions;
  bool backward, bfloat16;
  const std::int32_t* lengths;  // [M, B]
  const bool* mask;             // [M, B, T]
  Direction direction[2];
};

// Calls `visit` with the cell of that name. Returns whether there is one.
template <class Visit>
bool with_cell(std::string_view name, Visit visit) {
  if (name == "lstm") return visit(Lstm<false, false>{}), true;
  if (name == "lstm_peephole") return visit(Lstm<true, false>{}), true;
  if (name == "gru_reset_after") return visit(Gru<true>{}), true;
  if (name == "gru_reset_before") return visit(Gru<false>{}), true;
  return false;
}

// Both throw std::runtime_error with CUDA's reason.
int most_units(int device, const CellShape& shape, bool bfloat16);
void launch(std::string_view cell, const Problem& problem, CUstream_st* stream);

}  // namespace jaxrnn::gpu
