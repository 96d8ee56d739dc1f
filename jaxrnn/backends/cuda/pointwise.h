// The elementwise part of each cell, forward and backward, for every native backend.
//
// A step is one or two *stages*. A stage multiplies an operand by a matrix and then updates each
// unit on its own. Stage 0's operand is h; stage 1's is what stage 0 emitted; the last stage emits
// the new h. The time loop owns the products and the memory, and hands a cell an `io` for one unit
// (or one vector of units), whose values have the type `Io::Value`:
//
//   both ways   sigmoid(v), tanh(v); for a simple cell also relu(v), if_positive(test, v)
//               h()                 h as it entered the step
//               vector(k)           row k of the per-unit parameters
//               emit(v)             this stage's output (backward: stage 0 of two re-emits it)
//   forward     input(g)            block g of x W + b; keep(g, v) overwrites it for stage 1
//               product(g)          block g of this stage's product
//               c(), set_c(v)       the LSTM's cell state
//               save(k, v)          keeps v for the backward pass
//   backward    saved(k)
//               d_output()          the cotangent of what this stage emitted
//               d_c(), set_d_c(v)
//               d_h(), set_d_h(v)   h's cotangent by every route but stage 0's product
//               set_d_input(g, v), set_d_vector(k, v)
//               set_d_product(g, v) only where the stage has `own_cotangent`
#pragma once

#ifdef __CUDACC__
#define JAXRNN_INLINE __host__ __device__ __forceinline__
#else
#define JAXRNN_INLINE inline __attribute__((always_inline))
#endif

namespace jaxrnn {

struct Stage {
  int first_block;  // the gate blocks of `recurrent_kernel` that the stage multiplies by
  int blocks;
  bool own_cotangent;  // otherwise the product's cotangent is that of the same blocks of the input
  bool projects;       // multiplies by `projection_kernel` instead
};

struct CellShape {
  int blocks;   // gate blocks
  int saved;    // values saved per unit and step, besides h
  int vectors;  // rows of per-unit parameters
  bool has_c;
  int stages;
  Stage stage[2];
};

template <class V>
JAXRNN_INLINE V sigmoid_slope(V y) {
  return y - y * y;
}

template <class V>
JAXRNN_INLINE V tanh_slope(V y) {
  return 1 - y * y;
}

template <bool kPeephole, bool kProjection>
struct Lstm {
  static constexpr CellShape kShape{4,
                                    5,
                                    kPeephole ? 3 : 0,
                                    true,
                                    kProjection ? 2 : 1,
                                    {{0, 4, false, false}, {0, 1, true, true}}};

  template <int kStage, class Io>
  static JAXRNN_INLINE void forward(Io& io) {
    using V = typename Io::Value;
    if constexpr (kStage == 1) {
      io.emit(io.product(0));
    } else {
      V c = io.c();
      V z_i = io.input(0) + io.product(0), z_f = io.input(1) + io.product(1);
      V z_g = io.input(2) + io.product(2), z_o = io.input(3) + io.product(3);
      if constexpr (kPeephole) z_i += io.vector(0) * c, z_f += io.vector(1) * c;
      V i = io.sigmoid(z_i), f = io.sigmoid(z_f), g = io.tanh(z_g);
      V next = f * c + i * g;
      if constexpr (kPeephole) z_o += io.vector(2) * next;
      V o = io.sigmoid(z_o);
      io.save(0, i), io.save(1, f), io.save(2, g), io.save(3, o), io.save(4, c);
      io.set_c(next);
      io.emit(o * io.tanh(next));
    }
  }

  template <int kStage, class Io>
  static JAXRNN_INLINE void backward(Io& io) {
    using V = typename Io::Value;
    V d = io.d_output();
    if constexpr (kStage == 1) {
      io.set_d_product(0, d);
    } else {
      V i = io.saved(0), f = io.saved(1), g = io.saved(2), o = io.saved(3), c = io.saved(4);
      V next = f * c + i * g, shown = io.tanh(next);
      V d_o = d * shown * sigmoid_slope(o);
      V d_next = io.d_c() + d * o * tanh_slope(shown);
      if constexpr (kPeephole) d_next += d_o * io.vector(2);
      V d_i = d_next * g * sigmoid_slope(i), d_f = d_next * c * sigmoid_slope(f);
      V d_c = d_next * f;
      if constexpr (kPeephole) {
        d_c += d_i * io.vector(0) + d_f * io.vector(1);
        io.set_d_vector(0, d_i * c), io.set_d_vector(1, d_f * c), io.set_d_vector(2, d_o * next);
      }
      io.set_d_input(0, d_i), io.set_d_input(1, d_f);
      io.set_d_input(2, d_next * i * tanh_slope(g)), io.set_d_input(3, d_o);
      io.set_d_c(d_c);
      if constexpr (kProjection) io.emit(o * shown);
    }
    if constexpr (kStage == kShape.stages - 1) io.set_d_h(V{});
  }
};

// With the reset after the product, a step is one stage and `vector(0)` is the candidate's bias.
// With it before, stage 0 emits r h and stage 1 multiplies that for the candidate.
template <bool kResetAfter>
struct Gru {
  static constexpr CellShape kShape =
      kResetAfter ? CellShape{3, 4, 1, false, 1, {{0, 3, true, false}, {}}}
                  : CellShape{3, 3, 0, false, 2, {{0, 2, false, false}, {2, 1, false, false}}};

  template <int kStage, class Io>
  static JAXRNN_INLINE void forward(Io& io) {
    using V = typename Io::Value;
    if constexpr (kStage == 1) {
      blend(io, io.input(1), io.product(0));
    } else {
      V r = io.sigmoid(io.input(0) + io.product(0)), z = io.sigmoid(io.input(1) + io.product(1));
      io.save(0, r), io.save(1, z);
      if constexpr (kResetAfter) {
        V recalled = io.product(2) + io.vector(0);
        io.save(3, recalled);
        blend(io, z, r * recalled);
      } else {
        io.keep(1, z);
        io.emit(r * io.h());
      }
    }
  }

  template <int kStage, class Io>
  static JAXRNN_INLINE void backward(Io& io) {
    using V = typename Io::Value;
    V d = io.d_output(), h = io.h();
    if constexpr (kStage == kShape.stages - 1) {
      V z = io.saved(1), n = io.saved(2);
      V d_z = d * (h - n) * sigmoid_slope(z), d_n = d * (1 - z) * tanh_slope(n);
      io.set_d_input(1, d_z), io.set_d_input(2, d_n);
      io.set_d_h(d * z);
      if constexpr (kResetAfter) {
        V r = io.saved(0), d_r = d_n * io.saved(3) * sigmoid_slope(r);
        io.set_d_input(0, d_r);
        io.set_d_product(0, d_r), io.set_d_product(1, d_z), io.set_d_product(2, d_n * r);
        io.set_d_vector(0, d_n * r);
      }
    } else {
      V r = io.saved(0);
      io.set_d_input(0, d * h * sigmoid_slope(r));
      io.set_d_h(io.d_h() + d * r);
      io.emit(r * h);
    }
  }

 private:
  template <class Io, class V>
  static JAXRNN_INLINE void blend(Io& io, V z, V recalled) {
    V n = io.tanh(io.input(2) + recalled);
    io.save(2, n);
    io.emit(z * io.h() + (1 - z) * n);
  }
};

template <bool kRelu>
struct Simple {
  static constexpr CellShape kShape{1, 1, 0, false, 1, {{0, 1, false, false}, {}}};

  template <int kStage, class Io>
  static JAXRNN_INLINE void forward(Io& io) {
    using V = typename Io::Value;
    V z = io.input(0) + io.product(0), h;
    if constexpr (kRelu) {
      h = io.relu(z);
    } else {
      h = io.tanh(z);
    }
    io.save(0, h);
    io.emit(h);
  }

  template <int kStage, class Io>
  static JAXRNN_INLINE void backward(Io& io) {
    using V = typename Io::Value;
    V d = io.d_output(), h = io.saved(0);
    if constexpr (kRelu) {
      io.set_d_input(0, io.if_positive(h, d));
    } else {
      io.set_d_input(0, d * tanh_slope(h));
    }
    io.set_d_h(V{});
  }
};

}  // namespace jaxrnn
