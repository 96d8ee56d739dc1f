// The time loop, forward. The input's product is done a chunk of steps at a time, so it has many
// rows whatever the batch, and its result is still in cache when the steps read it.
#pragma once

#include "walk.h"

namespace jaxrnn {

template <class T>
class Forward {
 public:
  Forward(const Problem<T>& p, const Plan& plan, Carver& carver)
      : p_(p), plan_(plan), cell_(*p.cell) {
    for (Rows<T>& h : h_) h = carver.rows<T>(plan.block_rows, p.outputs);
    middle_ = carver.rows<T>(cell_.stages > 1 ? plan.block_rows : 0, p.units);
    for (int index = 0; index < plan.slices; ++index) {
      Slice& s = slices_.emplace_back();
      s.units = plan.share_of<T>(p.units, index);
      s.outputs = plan.share_of<T>(p.outputs, index);
      const Index gates = cell_.blocks * s.units.size;
      const Index widest = std::max({p.inputs, p.units, p.outputs});
      s.multiplier = Multiplier<T>(carver, p.xs.storage, plan.chunk_rows, widest, 0);
      s.input_kernel = s.multiplier.reserve(carver, p.inputs, gates);
      for (int stage = 0; stage < cell_.stages; ++stage) {
        const Index columns = cell_.stage[stage].blocks * range(s, stage).size;
        s.matrices[stage] = s.multiplier.reserve(carver, p.operand_width(stage), columns);
      }
      s.bias = carver.rows<T>(1, gates);
      s.bias.stride = 0;
      s.cursors = Cursors(carver, plan.block_rows);
      s.steps = carver.take<Index>(plan.chunk_rows);
      s.operand = carver.rows<T>(plan.chunk_rows, p.inputs);
      s.input = carver.rows<T>(plan.chunk_rows, gates);
      s.state = carver.rows<T>(plan.block_rows, std::max(p.units, p.outputs));
      s.product = carver.rows<T>(plan.block_rows, std::max(gates, s.outputs.size));
      s.c = carver.rows<T>(cell_.has_c ? plan.block_rows : 0, s.units.size);
    }
  }

  void begin(const Task& task, int slice) {
    Slice& s = slices_[slice];
    const Weights<T>& w = p_.directions[task.direction].weights;
    s.multiplier.pack(w.input_kernel + task.member * p_.inputs * p_.gates(), p_.gates(), p_.units,
                      cell_.blocks, s.units, s.input_kernel);
    for (int stage = 0; stage < cell_.stages; ++stage) {
      s.multiplier.pack(p_.matrix(w, task.member, stage), p_.matrix_stride(stage), p_.units,
                        cell_.stage[stage].blocks, range(s, stage), s.matrices[stage]);
    }
    for (int g = 0; w.bias && g < cell_.blocks; ++g) {
      copy(w.bias + task.member * p_.gates() + g * p_.units + s.units.begin, s.units.size,
           s.bias.data + g * s.units.size);
    }
  }

  void run(const Task& task, Block block, Teammate& mate) {
    const Direction<T>& d = p_.directions[task.direction];
    mate.phase([&](int slice) { enter(d, block, slice); });
    for (Index k = 0; k < block.steps();) {
      const Index first = k, end = k + block.chunk_steps(k, 1, plan_.chunk_rows);
      for (Index offset = 0; k < end; ++k) {
        const Index active = block.active(k);
        for (int stage = 0; stage < cell_.stages; ++stage) {
          mate.phase([&](int slice) {
            if (k == first && stage == 0) project(d, block, slices_[slice], first, end);
            step(task, block, slices_[slice], stage, k, offset, active);
          });
        }
        offset += active;
      }
    }
    mate.phase([&](int slice) { leave(d, block, slices_[slice]); });
  }

  static void finish(const Task&, int, const Forward*, Index) {}

 private:
  struct alignas(kCacheLine) Slice {
    Range units, outputs;
    Multiplier<T> multiplier;
    Right<T> input_kernel, matrices[2];  // this slice's columns of each gate block
    Cursors cursors;
    Index* steps;                  // [chunk] where each of the chunk's rows lies in xs
    Rows<T> bias, operand, input;  // [chunk] x, and x W + b
    Rows<T> state, product;        // [block] a stage's operand, rounded, and its product
    Rows<T> c;                     // [block]
  };

  Range range(const Slice& s, int stage) const {
    return cell_.stage[stage].projects ? s.outputs : s.units;
  }

  void enter(const Direction<T>& d, Block block, int slice) {
    Slice& s = slices_[slice];
    s.cursors.start(p_, block, d.reverse);
    for (Index r = 0; r < block.count; ++r) {
      const Index row = block.sequences[r].row;
      copy(d.initial.h + row * p_.outputs + s.outputs.begin, s.outputs.size,
           h_[0][r] + s.outputs.begin);
      if (cell_.has_c) copy(d.initial.c + row * p_.units + s.units.begin, s.units.size, s.c[r]);
    }
    zero_skipped(p_, block, slice, plan_.slices, d.ys, p_.outputs);
    zero_skipped(p_, block, slice, plan_.slices, {d.every.h}, p_.outputs);
    zero_skipped(p_, block, slice, plan_.slices, {d.every.c}, p_.units);
  }

  void project(const Direction<T>& d, Block block, Slice& s, Index first, Index end) {
    Index rows = 0;
    for (Index k = first; k < end; ++k) {
      for (Index r = 0, active = block.active(k); r < active; ++r, ++rows) {
        s.steps[rows] = s.cursors.advance(r);
        p_.xs.read(s.steps[rows] * p_.inputs, p_.inputs, s.operand[rows]);
      }
    }
    s.multiplier.multiply(Left<T>::by_rows(s.operand), rows, s.input_kernel, s.input,
                          d.weights.bias ? s.bias : Rows<T>{});
  }

  // One stage of step k, whose rows start at `offset` in the chunk.
  void step(const Task& task, Block block, Slice& s, int stage, Index k, Index offset,
            Index active) {
    const Direction<T>& d = p_.directions[task.direction];
    const Index* steps = s.steps + offset;
    const Index units = p_.units, outputs = p_.outputs;
    const auto resets = [&](Index r) { return d.resets && d.resets[steps[r]]; };
    const auto entering = [&](Index r) {
      return resets(r) ? d.reset.h + block.sequences[r].row * outputs : h_[k % 2][r];
    };

    Rows<T> operand = stage == 0 ? h_[k % 2] : middle_;
    if (d.resets || p_.xs.storage != Storage::kFull) {
      for (Index r = 0; r < active; ++r) {
        copy_rounded(p_.xs.storage, stage == 0 ? entering(r) : operand[r], p_.operand_width(stage),
                     s.state[r]);
        if (stage == 0 && cell_.has_c && resets(r)) {
          copy(d.reset.c + block.sequences[r].row * units + s.units.begin, s.units.size, s.c[r]);
        }
      }
      operand = s.state;
    }
    s.multiplier.multiply(Left<T>::by_rows(operand), active, s.matrices[stage], s.product);

    const bool last = stage == cell_.stages - 1;
    const Range own = range(s, stage);
    const Rows<T> emitted = last ? h_[1 - k % 2] : middle_;
    const auto update = (d.saved ? cell_.forward : cell_.inference)[stage];
    Row<T> row{own.size, units};
    if (d.weights.vectors)
      row.vectors = d.weights.vectors + task.member * cell_.vectors * units + s.units.begin;
    for (Index r = 0; r < active; ++r) {
      const T* h = entering(r) + s.outputs.begin;
      if (d.saved) {
        T* saved = d.saved + (block.sequences[r].row * p_.time + k) * p_.saved_width();
        if (last && plan_.slices == 1 && k + 1 < block.sequences[r].steps) {
          prefetch(saved + p_.saved_width(), p_.saved_width() * sizeof(T));
        }
        if (stage == 0) copy(h, s.outputs.size, saved + s.outputs.begin);
        row.saved = saved + outputs + s.units.begin;
      }
      row.h = h, row.input = s.input[offset + r], row.product = s.product[r], row.c = s.c[r];
      row.emitted = emitted[r] + own.begin;
      update(row);
    }
    for (Index r = 0; last && r < active; ++r) {
      const T* h = emitted[r] + own.begin;
      if (d.ys) d.ys.write(steps[r] * outputs + own.begin, own.size, h);
      if (d.every.h) copy(h, own.size, d.every.h + steps[r] * outputs + own.begin);
      if (d.every.c) copy(s.c[r], s.units.size, d.every.c + steps[r] * units + s.units.begin);
    }
  }

  void leave(const Direction<T>& d, Block block, Slice& s) {
    for (Index r = 0; r < block.count; ++r) {
      const auto [row, steps] = block.sequences[r];
      const T* h = h_[steps % 2][r] + s.outputs.begin;
      if (d.final.h) copy(h, s.outputs.size, d.final.h + row * p_.outputs + s.outputs.begin);
      if (d.final.c) copy(s.c[r], s.units.size, d.final.c + row * p_.units + s.units.begin);
    }
  }

  const Problem<T>& p_;
  const Plan& plan_;
  const CellKernel<T>& cell_;
  // Shared by the slices. Step k reads h_[k % 2] and writes the other.
  Rows<T> h_[2], middle_;
  std::vector<Slice> slices_;
};

}  // namespace jaxrnn
