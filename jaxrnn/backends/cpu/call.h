// One call of the kernel, as the binding hands it over. Nothing here depends on XLA.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace jaxrnn {

using Index = std::int64_t;

// Runs a function on some other thread, at some time; or at once, or never.
using Schedule = std::function<void(std::function<void()>)>;

struct Threads {
  int available = 1;
  int slices = 0;  // if set, all threads are used whether or not they pay, with this many slices
  Schedule schedule;
};

struct Buffer {
  char* data = nullptr;
  Index bytes = 0;
};

// M members, each with weights of its own, have B rows of T steps. An array of steps is
// [M B / inner, T, inner], so `inner` is 1 if time follows the rows, and B if it precedes them.
struct Sizes {
  Index members, batch, time, inner;
};

// Runs the programs in `words`. `arguments` are the lengths [M, B] and the mask [steps], each empty
// if absent, and then the buffers that each program reads; `results` are those that they write.
// Throws std::invalid_argument, before any work, unless the buffers fit the programs.
void run_loops(const std::int32_t* words, Index count, Sizes sizes,
               const std::vector<Buffer>& arguments, const std::vector<Buffer>& results,
               const Threads& threads);

// y[t] is the sum of kernel[k] * x[t + k] over k < remaining[t], added in the order of k.
struct RowConvolution {
  Index steps, taps, features;    // the steps of all sequences, end to end
  const float *x, *kernel;        // [steps or taps, features]
  const std::int32_t* remaining;  // [steps]; any value is safe
  float* y;                       // [steps, features]; must not overlap x
};

void run_row_convolution(const RowConvolution& call, const Threads& threads);

}  // namespace jaxrnn
