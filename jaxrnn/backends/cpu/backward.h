// The time loop, backward. The gates' cotangents are collected for a chunk of steps, and the
// gradients of the weights and the input are then products over the whole chunk. So nothing here
// grows with the length, and what the forward pass saved is only read.
#pragma once

#include "walk.h"

namespace jaxrnn {

template <class T>
class Backward {
 public:
  Backward(const Problem<T>& p, const Plan& plan, Carver& carver)
      : p_(p), plan_(plan), cell_(*p.cell) {
    const Index block = plan.block_rows, chunk = plan.chunk_rows;
    const Index widest = std::max({p.gates(), p.outputs, p.inputs});
    d_input_ = carver.rows<T>(chunk, p.gates());
    d_vectors_ = carver.rows<T>(cell_.vectors ? chunk : 0, cell_.vectors * p.units);
    xs_ = carver.rows<T>(chunk, p.inputs);
    for (int stage = 0; stage < cell_.stages; ++stage) {
      const Stage& s = cell_.stage[stage];
      operands_[stage] = carver.rows<T>(chunk, p.operand_width(stage));
      d_products_[stage] = s.own_cotangent ? carver.rows<T>(chunk, p.stage_width(stage)) : d_input_;
      first_column_[stage] = s.first_block * p.units;
    }
    for (int index = 0; index < plan.slices; ++index) {
      Slice& s = slices_.emplace_back();
      s.units = plan.share_of<T>(p.units, index);
      s.outputs = plan.share_of<T>(p.outputs, index);
      s.inputs = plan.share_of<T>(p.inputs, index);
      s.multiplier = Multiplier<T>(carver, p.xs.storage, chunk, widest, widest);
      s.input_kernel = s.multiplier.reserve(carver, p.gates(), s.inputs.size);
      for (int stage = 0; stage < cell_.stages; ++stage) {
        s.matrices[stage] =
            s.multiplier.reserve(carver, p.stage_width(stage), operand_range(s, stage).size);
      }
      s.cursors = Cursors(carver, block);
      s.steps = carver.take<Index>(chunk);
      s.ones = carver.take<T>(chunk);
      s.d_h = carver.rows<T>(block, s.outputs.size);
      s.d_c = carver.rows<T>(block, s.units.size);
      s.d_middle = carver.rows<T>(block, s.units.size);
      s.d_xs = carver.rows<T>(chunk, s.inputs.size);
      for (int which = 0; which < gradients(); ++which) {
        const Gradient g = gradient(Task{}, s, which);
        s.columns[which] = plan.share_of<T>(g.width, index);
        s.sums[which] = carver.rows<T>(g.height, s.columns[which].size);
      }
    }
  }

  void begin(const Task& task, int slice) {
    Slice& s = slices_[slice];
    const Direction<T>& d = p_.directions[task.direction];
    if (d.d_xs) {
      s.multiplier.pack_transposed(d.weights.input_kernel + task.member * p_.inputs * p_.gates(),
                                   p_.gates(), s.inputs, s.input_kernel);
    }
    for (int stage = 0; stage < cell_.stages; ++stage) {
      s.multiplier.pack_transposed(p_.matrix(d.weights, task.member, stage),
                                   p_.matrix_stride(stage), operand_range(s, stage),
                                   s.matrices[stage]);
    }
    std::fill_n(s.ones, plan_.chunk_rows, T{1});
    s.has_sums = false;
  }

  void run(const Task& task, Block block, Teammate& mate) {
    const Direction<T>& d = p_.directions[task.direction];
    mate.phase([&](int slice) { enter(d, block, slice); });
    for (Index k = block.steps() - 1; k >= 0;) {
      // A stage's product needs every slice's cotangents, so it waits for the next phase.
      Place previous{};
      for (Index left = block.chunk_steps(k, -1, plan_.chunk_rows); left > 0; --left, --k) {
        const Index offset = previous.offset + previous.active, active = block.active(k);
        for (int stage = cell_.stages - 1; stage >= 0; --stage) {
          const Place place{stage, offset, active};
          mate.phase([&](int slice) {
            propagate(d, block, slices_[slice], previous);
            step(task, block, slices_[slice], k, place);
          });
          previous = place;
        }
      }
      mate.phase([&](int slice) {
        propagate(d, block, slices_[slice], previous);
        collect(task, slices_[slice], previous.offset + previous.active);
      });
    }
    mate.phase([&](int slice) { leave(d, block, slices_[slice]); });
  }

  // Writes a slice's columns of the weights' gradients, summed over a member's groups of rows.
  static void finish(const Task& task, int slice, const Backward* groups, Index count) {
    const Slice& first = groups->slices_[slice];
    for (int which = 0; which < groups->gradients(); ++which) {
      const Gradient g = groups->gradient(task, first, which);
      const Range columns = first.columns[which];
      for (Index r = 0; g.result && r < g.height; ++r) {
        T* to = g.result + r * g.result_stride + columns.begin;
        clear(to, columns.size);
        for (Index group = 0; group < count; ++group) {
          const Slice& s = groups[group].slices_[slice];
          if (s.has_sums) add(s.sums[which][r], columns.size, to);
        }
      }
    }
  }

 private:
  static constexpr int kMostGradients = 5;

  struct alignas(kCacheLine) Slice {
    Range units, outputs, inputs;
    Multiplier<T> multiplier;
    Right<T> input_kernel, matrices[2];  // transposed
    Cursors cursors;
    Index* steps;                // [chunk] where each of the chunk's rows lies in xs
    T* ones;                     // [chunk]
    Rows<T> d_h, d_c, d_middle;  // [block]
    Rows<T> d_xs;                // [chunk]
    Range columns[kMostGradients];
    Rows<T> sums[kMostGradients];
    bool has_sums;
  };

  // One stage of one step, whose rows start at `offset` in the chunk.
  struct Place {
    int stage;
    Index offset, active;
  };

  // A parameter's gradient is left^T right, summed over chunks. For a bias, left is all ones.
  struct Gradient {
    Left<T> left;
    Index height;
    Rows<T> right;
    Index first_column, width;
    T* result;  // null if nobody asked
    Index result_stride;
  };

  int gradients() const { return 3 + cell_.stages; }

  Gradient gradient(const Task& task, const Slice& s, int which) const {
    const Weights<T>& to = p_.directions[task.direction].d_weights;
    const auto whole = [&](Left<T> left, Index height, Rows<T> right, Index width, T* all) {
      return Gradient{left, height, right, 0, width, all ? all + task.member * height * width : all,
                      width};
    };
    const Left<T> ones{s.ones, 0, 1};
    if (which == 0)
      return whole(Left<T>::transposed(xs_), p_.inputs, d_input_, p_.gates(), to.input_kernel);
    if (which == 1) return whole(ones, 1, d_input_, p_.gates(), to.bias);
    if (which == 2) return whole(ones, 1, d_vectors_, cell_.vectors * p_.units, to.vectors);
    const int stage = which - 3;
    return {Left<T>::transposed(operands_[stage]),
            p_.operand_width(stage),
            d_products_[stage],
            first_column_[stage],
            p_.stage_width(stage),
            p_.matrix(to, task.member, stage),
            p_.matrix_stride(stage)};
  }

  static Range operand_range(const Slice& s, int stage) { return stage == 0 ? s.outputs : s.units; }

  // Calls visit(cotangent, its share of columns, its whole width, part of a State) for h and c.
  template <class Visit>
  JAXRNN_INLINE void for_state(const Slice& s, Index r, Visit visit) const {
    visit(s.d_h[r], s.outputs, p_.outputs, &State<T>::h);
    if (cell_.has_c) visit(s.d_c[r], s.units, p_.units, &State<T>::c);
  }

  void enter(const Direction<T>& d, Block block, int slice) {
    Slice& s = slices_[slice];
    s.cursors.start(p_, block, !d.reverse);
    for (Index r = 0; r < block.count; ++r) {
      for_state(s, r, [&](T* cotangent, Range own, Index width, auto part) {
        const Index at = block.sequences[r].row * width + own.begin;
        clear(cotangent, own.size);
        if (d.final.*part) copy(d.final.*part + at, own.size, cotangent);
        if (d.reset.*part) clear(d.reset.*part + at, own.size);
      });
    }
    zero_skipped(p_, block, slice, plan_.slices, d.d_xs, p_.inputs);
  }

  // The rows of a step lie far apart, which defeats the hardware's prefetcher. This fetches whole
  // rows, so it suits only a task that is not sliced.
  JAXRNN_INLINE void prefetch_step(const Direction<T>& d, const T* saved, Index at) const {
    prefetch(saved, p_.saved_width() * sizeof(T));
    if (d.ys) d.ys.prefetch(at * p_.outputs, p_.outputs);
    if (d.d_weights.input_kernel) p_.xs.prefetch(at * p_.inputs, p_.inputs);
  }

  // The pointwise part of one stage of step k.
  void step(const Task& task, Block block, Slice& s, Index k, Place place) {
    const Direction<T>& d = p_.directions[task.direction];
    const auto [stage, offset, active] = place;
    const bool last = stage == cell_.stages - 1;
    const Range own = cell_.stage[stage].projects ? s.outputs : s.units;
    const Storage storage = p_.xs.storage;
    Row<T> row{own.size, p_.units};
    if (d.weights.vectors)
      row.vectors = d.weights.vectors + task.member * cell_.vectors * p_.units + s.units.begin;
    for (Index r = 0, i = offset; r < active; ++r, ++i) {
      T* saved = d.saved + (block.sequences[r].row * p_.time + k) * p_.saved_width();
      row.h = saved + s.outputs.begin;
      if (last) {
        const Index at = s.steps[i] = s.cursors.advance(r);
        if (k > 0 && plan_.slices == 1)
          prefetch_step(d, saved - p_.saved_width(), s.cursors.peek(r));
        if (d.ys) d.ys.add_to(at * p_.outputs + s.outputs.begin, s.outputs.size, s.d_h[r]);
        for_state(s, r, [&](T* cotangent, Range own, Index width, auto part) JAXRNN_LAMBDA {
          if (d.every.*part) add(d.every.*part + at * width + own.begin, own.size, cotangent);
        });
        if (d.d_weights.input_kernel) {
          p_.xs.read(at * p_.inputs + s.inputs.begin, s.inputs.size, xs_[i] + s.inputs.begin);
        }
        copy_rounded(storage, row.h, s.outputs.size, operands_[0][i] + s.outputs.begin);
      }
      row.saved = saved + p_.outputs + s.units.begin;
      row.d_output = last ? s.d_h[r] : s.d_middle[r];
      row.d_h = s.d_h[r], row.d_c = s.d_c[r];
      row.d_input = d_input_[i] + s.units.begin;
      row.d_product = d_products_[stage][i] + own.begin;
      if (cell_.vectors) row.d_vectors = d_vectors_[i] + s.units.begin;
      if (!last) row.emitted = operands_[1][i] + own.begin;
      cell_.backward[stage](row);
      if (!last) copy_rounded(storage, row.emitted, own.size, row.emitted);
    }
  }

  // Carries a stage's cotangents through its matrix. Past stage 0, a reset takes the state's.
  void propagate(const Direction<T>& d, Block block, Slice& s, Place place) {
    const auto [stage, offset, active] = place;
    if (active == 0) return;
    const auto left = Left<T>::by_rows(d_products_[stage], offset, first_column_[stage]);
    if (stage == 1) return s.multiplier.multiply(left, active, s.matrices[1], s.d_middle);
    s.multiplier.multiply(left, active, s.matrices[0], s.d_h, s.d_h);
    for (Index r = 0; d.resets && r < active; ++r) {
      if (!d.resets[s.steps[offset + r]]) continue;
      for_state(s, r, [&](T* cotangent, Range own, Index width, auto part) {
        if (d.reset.*part)
          add(cotangent, own.size, d.reset.*part + block.sequences[r].row * width + own.begin);
        clear(cotangent, own.size);
      });
    }
  }

  // The products over a whole chunk.
  void collect(const Task& task, Slice& s, Index rows) {
    for (int which = 0; which < gradients(); ++which) {
      const Gradient g = gradient(task, s, which);
      if (!g.result) continue;
      const Range columns{g.first_column + s.columns[which].begin, s.columns[which].size};
      s.multiplier.multiply(g.left, g.height, s.multiplier.borrow(g.right, rows, columns),
                            s.sums[which], s.has_sums ? s.sums[which] : Rows<T>{});
    }
    s.has_sums = true;

    const Stored<T> d_xs = p_.directions[task.direction].d_xs;
    if (!d_xs) return;
    s.multiplier.multiply(Left<T>::by_rows(d_input_), rows, s.input_kernel, s.d_xs);
    for (Index i = 0; i < rows; ++i)
      d_xs.write(s.steps[i] * p_.inputs + s.inputs.begin, s.inputs.size, s.d_xs[i]);
  }

  void leave(const Direction<T>& d, Block block, Slice& s) {
    for (Index r = 0; r < block.count; ++r) {
      for_state(s, r, [&](T* cotangent, Range own, Index width, auto part) {
        if (d.initial.*part)
          copy(cotangent, own.size, d.initial.*part + block.sequences[r].row * width + own.begin);
      });
    }
  }

  const Problem<T>& p_;
  const Plan& plan_;
  const CellKernel<T>& cell_;
  // [chunk], shared: each slice writes its own columns, and reads all in a later phase.
  Rows<T> d_input_, d_vectors_, xs_, operands_[2], d_products_[2];
  Index first_column_[2] = {};
  std::vector<Slice> slices_;
};

}  // namespace jaxrnn
