// One call's sizes and buffers. M members, each with weights of its own, have B rows of T steps.
#pragma once

#include <algorithm>
#include <vector>

#include "halves.h"
#include "units.h"

namespace jaxrnn {

template <class T>
struct State {
  T *c = nullptr, *h = nullptr;  // last axes H and P; only an LSTM has c
};

template <class T>
struct Weights {
  T* input_kernel = nullptr;       // [M, D, G H]
  T* recurrent_kernel = nullptr;   // [M, P, G H]
  T* bias = nullptr;               // [M, G H], optional
  T* vectors = nullptr;            // [M, rows, H], optional: peepholes, or the candidate's bias
  T* projection_kernel = nullptr;  // [M, H, P]
};

// The buffers of one direction. None overlaps another, and a null result is not computed. `steps`
// stands for [M, B, T], or [M, T, B] in a time-major call.
template <class T>
struct Direction {
  bool reverse = false;
  Weights<T> weights;
  const bool* resets = nullptr;  // [steps], optional: start this step from `reset`

  // [M, B, T, P + saved H]: h and the cell's values for each row's real steps, in the order run.
  // Written going forward, if not null, and only read going backward.
  T* saved = nullptr;

  // Going forward the first two are read and the others written. Going backward all stand for
  // their cotangents: the first two are written, and the others read unless null.
  State<T> initial, reset;  // [M, B, .]
  State<T> final;           // [M, B, .]
  State<T> every;           // [steps, .], zero at skipped steps
  Stored<T> ys;             // [steps, P], zero at skipped steps

  Weights<T> d_weights;
  Stored<T> d_xs;  // [steps, D]: this direction's share
};

template <class T>
struct Problem {
  const CellKernel<T>* cell = nullptr;
  Index members = 0, batch = 0, time = 0;
  Index inputs = 0, units = 0, outputs = 0;  // D, H, P
  bool time_major = false;
  Stored<T> xs;                           // [steps, D]; skipped steps are never read
  const std::int32_t* lengths = nullptr;  // [M, B], optional; any value is safe
  const bool* mask = nullptr;             // [steps], optional
  std::vector<Direction<T>> directions;

  Index gates() const { return cell->blocks * units; }
  Index saved_width() const { return outputs + cell->saved * units; }

  // What a stage multiplies: rows of `operand_width` by a matrix with blocks of `stage_units`.
  Index operand_width(int stage) const { return stage == 0 ? outputs : units; }
  Index stage_units(int stage) const { return cell->stage[stage].projects ? outputs : units; }
  Index stage_width(int stage) const { return cell->stage[stage].blocks * stage_units(stage); }
  Index matrix_stride(int stage) const { return cell->stage[stage].projects ? outputs : gates(); }

  T* matrix(const Weights<T>& weights, Index member, int stage) const {
    const Stage& s = cell->stage[stage];
    T* all = s.projects ? weights.projection_kernel : weights.recurrent_kernel;
    if (!all) return nullptr;
    return all + member * operand_width(stage) * matrix_stride(stage) + s.first_block * units;
  }

  // Rows count through all members: row = member * B + b. Its step t is first_step + t *
  // step_stride.
  Index first_step(Index row) const {
    return time_major ? row / batch * batch * time + row % batch : row * time;
  }
  Index step_stride() const { return time_major ? batch : 1; }
  Index length(Index row) const {
    return lengths ? std::clamp<Index>(lengths[row], 0, time) : time;
  }

  bool is_real(Index row, Index t) const {
    return t < length(row) && (!mask || mask[first_step(row) + t * step_stride()]);
  }
};

}  // namespace jaxrnn
