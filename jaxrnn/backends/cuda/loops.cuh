// The two kernels: one thread's walk over time, forward and backward.
//
// The products hold barriers, so only what the whole cluster agrees on may guard them. A row that
// skips a step computes it with the others, and the result is selected away.
#pragma once

#include <cmath>

#include "tile.cuh"

namespace jaxrnn::gpu {

constexpr int kMostBlocks = 4, kMostSaved = 5, kMostVectors = 3;

// The `io` of pointwise.h, in registers.
struct Unit {
  using Value = float;
  float h_, c_, emitted, vectors[kMostVectors], inputs[kMostBlocks], products[kMostBlocks], kept[kMostSaved];
  float d_output_, d_c_, d_h_, d_inputs[kMostBlocks], d_products[kMostBlocks], d_vectors[kMostVectors];

  JAXRNN_INLINE float sigmoid(float v) const { return 1 / (1 + expf(-v)); }
  JAXRNN_INLINE float tanh(float v) const { return tanhf(v); }
  JAXRNN_INLINE float h() const { return h_; }
  JAXRNN_INLINE float vector(int k) const { return vectors[k]; }
  JAXRNN_INLINE void emit(float v) { emitted = v; }

  JAXRNN_INLINE float input(int g) const { return inputs[g]; }
  JAXRNN_INLINE void keep(int g, float v) { inputs[g] = v; }
  JAXRNN_INLINE float product(int g) const { return products[g]; }
  JAXRNN_INLINE float c() const { return c_; }
  JAXRNN_INLINE void set_c(float v) { c_ = v; }
  JAXRNN_INLINE void save(int k, float v) { kept[k] = v; }

  JAXRNN_INLINE float saved(int k) const { return kept[k]; }
  JAXRNN_INLINE float d_output() const { return d_output_; }
  JAXRNN_INLINE float d_c() const { return d_c_; }
  JAXRNN_INLINE float d_h() const { return d_h_; }
  JAXRNN_INLINE void set_d_c(float v) { d_c_ = v; }
  JAXRNN_INLINE void set_d_h(float v) { d_h_ = v; }
  JAXRNN_INLINE void set_d_input(int g, float v) { d_inputs[g] = v; }
  JAXRNN_INLINE void set_d_product(int g, float v) { d_products[g] = v; }
  JAXRNN_INLINE void set_d_vector(int k, float v) { d_vectors[k] = v; }
};

// One unit's entries in the arrays shaped [n, kCount, H], for one n. It does nothing unless `on`.
struct Place {
  Index n;
  int unit, units;
  bool on;

  template <int kCount = 1, class T>
  __device__ __forceinline__ void read(const T* array, float* to) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) to[k] = on && array ? widen(array[(n * kCount + k) * units + unit]) : 0;
  }

  template <int kCount = 1, class T>
  __device__ __forceinline__ void write(T* array, const float* from, bool real = true) const {
    if (!on || !array) return;
#pragma unroll
    for (int k = 0; k < kCount; ++k) narrow(real ? from[k] : 0, array[(n * kCount + k) * units + unit]);
  }
};

struct Carry {
  float c, h;

  __device__ __forceinline__ void read(Place at, State state) { at.read(state.c, &c), at.read(state.h, &h); }
  __device__ __forceinline__ void write(Place at, State state, bool real = true) const {
    at.write(state.c, &c, real), at.write(state.h, &h, real);
  }
};

// The step that a thread visits `count` visits in. Past the last visit it is a skipped one.
struct Step {
  Place at;
  bool runs;  // some row of the tile may be real
  bool real, flagged;

  template <class Tile>
  __device__ __forceinline__ Step(const Problem& p, const Direction& d, const Tile& tile, int count, bool descends) {
    const int t = descends ? p.time - 1 - count : count;
    const bool inside = t >= 0 && t < tile.length;
    at = {tile.row * p.time + t, tile.unit, p.units, tile.owns};
    runs = t < tile.longest;
    real = inside && (!p.mask || p.mask[at.n]);
    flagged = inside && d.resets && d.resets[at.n];
    within_ = inside;
  }

  __device__ __forceinline__ bool resets() const { return real && flagged; }

  // For loads, which then need not wait for the mask's.
  __device__ __forceinline__ Place source() const { return {at.n, at.unit, at.units, within_}; }

 private:
  bool within_;
};

template <class Cell, int kStage>
constexpr int kFirstBlock = Cell::kShape.stage[kStage].first_block;
template <class Cell, int kStage>
constexpr int kBlockCount = Cell::kShape.stage[kStage].blocks;

template <class Cell, class T, int kStage, class Meanwhile>
__device__ __forceinline__ void forward_stage(Tile<Cell, T, false>& tile, Unit& io, float operand, Meanwhile meanwhile) {
  T rounded;
  narrow(operand, rounded);
  operand = widen(rounded);
  tile.template multiply<kFirstBlock<Cell, kStage>, kBlockCount<Cell, kStage>>(&operand, io.products, meanwhile);
  Cell::template forward<kStage>(io);
}

template <class Cell, class T>
__global__ void __launch_bounds__(kMostThreads) forward(const __grid_constant__ Problem p, const Layout layout) {
  constexpr CellShape kShape = Cell::kShape;
  const Direction& d = p.direction[blockIdx.y];
  Tile<Cell, T, false> tile(p, d, layout);
  const Place row{tile.row, tile.unit, p.units, tile.owns};
  Unit io{};
  Place{tile.member, tile.unit, p.units, tile.owns}.read<kShape.vectors>(d.vectors, io.vectors);
  Carry carry, reset;
  carry.read(row, d.initial), reset.read(row, d.reset);

  Step next(p, d, tile, 0, d.reverse);
  for (int count = 0; count < p.time; ++count) {
    const Step step = next;
    const auto load = [&] {
      step.source().read<kShape.blocks>(d.gates, io.inputs);
      next = Step(p, d, tile, count + 1, d.reverse);
    };
    if (step.resets()) carry = reset;
    io.c_ = carry.c, io.h_ = carry.h;
    if (step.runs) {
      forward_stage<Cell, T, 0>(tile, io, io.h_, load);
      if constexpr (kShape.stages == 2) forward_stage<Cell, T, 1>(tile, io, io.emitted, [] {});
    } else {
      load();
    }
    if (step.real) carry = {io.c_, io.emitted};
    step.at.write(static_cast<T*>(d.ys), &carry.h, step.real);
    carry.write(step.at, d.every, step.real);
    step.at.write(d.entered, &io.h_, step.real);
    step.at.write<kShape.saved>(d.saved, io.kept, step.real);
  }
  carry.write(row, d.final);
}

// Returns the cotangent of the stage's operand.
template <class Cell, class T, int kStage, class Meanwhile>
__device__ __forceinline__ float backward_stage(Tile<Cell, T, true>& tile, Unit& io, float d_output, Meanwhile meanwhile) {
  constexpr bool kOwn = Cell::kShape.stage[kStage].own_cotangent;
  constexpr int kFirst = kFirstBlock<Cell, kStage>;
  io.d_output_ = d_output;
  Cell::template backward<kStage>(io);
  float d_operand;
  tile.template multiply<kFirst, kBlockCount<Cell, kStage>>(kOwn ? io.d_products : io.d_inputs + kFirst, &d_operand, meanwhile);
  return d_operand;
}

template <class Cell, class T>
__global__ void __launch_bounds__(kMostThreads) backward(const __grid_constant__ Problem p, const Layout layout) {
  constexpr CellShape kShape = Cell::kShape;
  const Direction& d = p.direction[blockIdx.y];
  Tile<Cell, T, true> tile(p, d, layout);
  const Place row{tile.row, tile.unit, p.units, tile.owns};
  Unit io{};
  Place{tile.member, tile.unit, p.units, tile.owns}.read<kShape.vectors>(d.vectors, io.vectors);
  Carry d_carry, d_reset{};
  d_carry.read(row, d.final);
  float d_vectors[kMostVectors] = {};

  // A step needs these before its product, so they are loaded during the product before that.
  Step next(p, d, tile, 0, !d.reverse);
  float entered, saved[kMostSaved], d_y;
  Carry d_every;
  const auto load_next = [&] {
    const Place from = next.source();
    from.read(d.entered, &entered), from.read<kShape.saved>(d.saved, saved);
    from.read(static_cast<const T*>(d.ys), &d_y), d_every.read(from, d.every);
  };
  load_next();

  for (int count = 0; count < p.time; ++count) {
    const Step step = next;
    const auto load = [&] { next = Step(p, d, tile, count + 1, !d.reverse), load_next(); };
    io.h_ = entered, io.d_c_ = d_carry.c + d_every.c;
#pragma unroll
    for (int k = 0; k < kShape.saved; ++k) io.kept[k] = saved[k];
    float flow = d_carry.h + d_every.h + d_y;
    if (step.runs) {
      if constexpr (kShape.stages == 2) flow = backward_stage<Cell, T, 1>(tile, io, flow, [] {});
      flow = backward_stage<Cell, T, 0>(tile, io, flow, load);
    } else {
      load();
    }
    if (step.real) {
      d_carry = {io.d_c_, io.d_h_ + flow};
#pragma unroll
      for (int k = 0; k < kShape.vectors; ++k) d_vectors[k] += io.d_vectors[k];
    }
    if (step.resets()) d_reset = {d_reset.c + d_carry.c, d_reset.h + d_carry.h}, d_carry = {};
    step.at.write<kShape.blocks>(d.gates, io.d_inputs, step.real);
    step.at.write<kShape.blocks>(d.d_products, io.d_products, step.real);
    step.at.write(d.emitted, &io.emitted, step.real);
  }
  d_carry.write(row, d.initial), d_reset.write(row, d.reset);
  row.write<kShape.vectors>(d.d_vectors, d_vectors);
}

}  // namespace jaxrnn::gpu
