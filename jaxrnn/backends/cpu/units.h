// Applies a cell's pointwise part along one row, a vector of units at a time.
#pragma once

#include <string_view>

#include "activations.h"

namespace jaxrnn {

// Pointers to one row's first unit in a slice. pointwise.h says what each one means.
template <class T>
struct Row {
  Index count;  // units in the slice, and the distance between blocks of `input` and `product`
  Index units;  // units in the cell, and the distance between blocks of everything else
  const T *h, *vectors;
  T *saved, *emitted;  // `vectors` and, going forward, `saved` may be null

  T *input, *c;
  const T* product;

  const T* d_output;
  T *d_c, *d_h, *d_input, *d_product, *d_vectors;
};

template <class T, int kVectors, class Count, bool kSaves>
struct Units {
  using Value = Bundle<T, kVectors>;
  const Row<T>& row;
  Index at;
  Count n;

  JAXRNN_INLINE Value get(const T* from, Index offset = 0) const {
    return Value::of([&](int i)
                         JAXRNN_LAMBDA { return load(from + offset + at + i * kLanes<T>, n); });
  }
  JAXRNN_INLINE void set(T* to, Index offset, const Value& v) const {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) store(to + offset + at + i * kLanes<T>, v[i], n);
  }

  JAXRNN_INLINE Value sigmoid(const Value& v) const { return jaxrnn::sigmoid(v); }
  JAXRNN_INLINE Value tanh(const Value& v) const { return jaxrnn::tanh(v); }
  JAXRNN_INLINE Value relu(const Value& v) const {  // written so that a NaN passes
    return Value::of([&](int i) JAXRNN_LAMBDA { return v[i] < 0 ? Vec<T>{} : v[i]; });
  }
  JAXRNN_INLINE Value if_positive(const Value& test, const Value& v) const {
    return Value::of([&](int i) JAXRNN_LAMBDA { return test[i] > 0 ? v[i] : Vec<T>{}; });
  }
  JAXRNN_INLINE Value h() const { return get(row.h); }
  JAXRNN_INLINE Value vector(int k) const {
    return row.vectors ? get(row.vectors, k * row.units) : Value{};
  }
  JAXRNN_INLINE void emit(Value v) const { set(row.emitted, 0, v); }

  JAXRNN_INLINE Value input(int g) const { return get(row.input, g * row.count); }
  JAXRNN_INLINE void keep(int g, Value v) const { set(row.input, g * row.count, v); }
  JAXRNN_INLINE Value product(int g) const { return get(row.product, g * row.count); }
  JAXRNN_INLINE Value c() const { return get(row.c); }
  JAXRNN_INLINE void set_c(Value v) const { set(row.c, 0, v); }
  JAXRNN_INLINE void save(int k, Value v) const {
    if (kSaves) set(row.saved, k * row.units, v);
  }

  JAXRNN_INLINE Value saved(int k) const { return get(row.saved, k * row.units); }
  JAXRNN_INLINE Value d_output() const { return get(row.d_output); }
  JAXRNN_INLINE Value d_c() const { return get(row.d_c); }
  JAXRNN_INLINE Value d_h() const { return get(row.d_h); }
  JAXRNN_INLINE void set_d_c(Value v) const { set(row.d_c, 0, v); }
  JAXRNN_INLINE void set_d_h(Value v) const { set(row.d_h, 0, v); }
  JAXRNN_INLINE void set_d_input(int g, Value v) const { set(row.d_input, g * row.units, v); }
  JAXRNN_INLINE void set_d_product(int g, Value v) const { set(row.d_product, g * row.units, v); }
  JAXRNN_INLINE void set_d_vector(int k, Value v) const { set(row.d_vectors, k * row.units, v); }
};

enum class Pass { kInference, kForward, kBackward };

// Runs the widest bundles that fit from unit `at` on, then narrower ones, then part of a vector.
template <class T, class Cell, int kStage, Pass kPass, int kVectors>
JAXRNN_INLINE void from_unit(const Row<T>& row, Index at) {
  const auto run = [&](auto n) JAXRNN_LAMBDA {
    Units<T, kVectors, decltype(n), kPass == Pass::kForward> io{row, at, n};
    if constexpr (kPass == Pass::kBackward) {
      Cell::template backward<kStage>(io);
    } else {
      Cell::template forward<kStage>(io);
    }
  };
  for (; at + kVectors * kLanes<T> <= row.count; at += kVectors * kLanes<T>) run(Whole{});
  if constexpr (kVectors > 1) {
    from_unit<T, Cell, kStage, kPass, kVectors / 2>(row, at);
  } else if (at < row.count) {
    run(Part{int(row.count - at)});
  }
}

template <class T, class Cell, int kStage, Pass kPass>
void along_row(const Row<T>& given) {
  const Row<T> row = given;  // a copy, which the stores cannot alias
  // Only the forward pass has enough activations to gain from four; double is spared the code.
  from_unit<T, Cell, kStage, kPass, sizeof(T) == 4 && kPass != Pass::kBackward ? 4 : 2>(row, 0);
}

// All that the time loops know of a cell.
template <class T>
struct CellKernel : CellShape {
  using Function = void (*)(const Row<T>&);
  std::string_view name;
  Function inference[2], forward[2], backward[2];  // by stage
};

template <class T, class Cell>
constexpr CellKernel<T> describe(std::string_view name) {
  constexpr int kLast = Cell::kShape.stages - 1;
  return {Cell::kShape,
          name,
          {along_row<T, Cell, 0, Pass::kInference>, along_row<T, Cell, kLast, Pass::kInference>},
          {along_row<T, Cell, 0, Pass::kForward>, along_row<T, Cell, kLast, Pass::kForward>},
          {along_row<T, Cell, 0, Pass::kBackward>, along_row<T, Cell, kLast, Pass::kBackward>}};
}

template <class T>
const CellKernel<T>* find_cell(std::string_view name) {
  static constexpr CellKernel<T> kCells[] = {
      describe<T, Lstm<false, false>>("lstm"),
      describe<T, Lstm<true, false>>("lstm_peephole"),
      describe<T, Lstm<false, true>>("lstm_projection"),
      describe<T, Lstm<true, true>>("lstm_peephole_projection"),
      describe<T, Gru<true>>("gru_reset_after"),
      describe<T, Gru<false>>("gru_reset_before"),
      describe<T, Simple<false>>("tanh"),
      describe<T, Simple<true>>("relu"),
  };
  for (const auto& cell : kCells) {
    if (cell.name == name) return &cell;
  }
  return nullptr;
}

}  // namespace jaxrnn
