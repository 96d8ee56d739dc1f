// The loops of the interpreter's operations: elementwise, reductions and running reductions.
#pragma once

#include <utility>

#include "bundle.h"
#include "operations.h"

namespace jaxrnn {

// Integers and booleans lie in the lanes of floating vectors, as their bits.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <class T>
JAXRNN_INLINE Vec<T> splat_bits(const T* from) {
  Int<T> bits;
  std::memcpy(&bits, from, sizeof bits);
  return bit_cast<Vec<T>>(Vec<Int<T>>{} + bits);
}

template <class T>
__attribute__((noinline)) void store_part(T* to, const Vec<T>* value, Index count) {
  store(to, *value, Part{int(count)});
}

// Stores the lanes of a vector that are within the `left` values of a line.
template <class T>
JAXRNN_INLINE void store_within(T* to, Vec<T> value, Index left) {
  if (left >= kLanes<T>) return store(to, value);
  store_part(to, &value, left);
}

// The lines of an operation's inputs. Bit i of kScalars says that input i is one scalar a line.
template <class T, int kInputs, unsigned kScalars>
struct Lines {
  const char* data[kInputs];
  Index strides[kInputs];

  JAXRNN_INLINE explicit Lines(const Sweep& s) {
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) data[i] = s.data[i + 1], strides[i] = s.strides[i + 1];
  }

  JAXRNN_INLINE void next() {
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) data[i] += strides[i];
  }

  template <int kInput, int kCount>
  JAXRNN_INLINE Bundle<T, kCount> get(Index at) const {
    if constexpr (kInput >= kInputs) {
      return {};
    } else if constexpr (kScalars >> kInput & 1) {
      const Vec<T> scalar = splat_bits(reinterpret_cast<const T*>(data[kInput]));
      return Bundle<T, kCount>::of([=](int) JAXRNN_LAMBDA { return scalar; });
    } else {
      const T* from = reinterpret_cast<const T*>(data[kInput]) + at;
      return Bundle<T, kCount>::of([=](int i) JAXRNN_LAMBDA { return load(from + i * kLanes<T>); });
    }
  }

  template <int kCount, class F>
  JAXRNN_INLINE Bundle<T, kCount> apply(F f, Index at) const {
    return f(get<0, kCount>(at), get<1, kCount>(at), get<2, kCount>(at), get<3, kCount>(at));
  }
};

template <class T, int kCount>
JAXRNN_INLINE void store_all(T* to, const Bundle<T, kCount>& values) {
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) store(to + i * kLanes<T>, values[i]);
}

// result = f(a, b, c, d), in bundles of kWidest vectors while they fit. The result may be an input.
template <class T, int kInputs, unsigned kScalars, int kWidest, class F>
JAXRNN_INLINE void map_lines(const Sweep& s, F f) {
  Lines<T, kInputs, kScalars> in(s);
  const Index width = s.width, stride = s.strides[0];
  char* line = s.data[0];
  for (Index left = s.count; left > 0; --left, line += stride, in.next()) {
    T* to = reinterpret_cast<T*>(line);
    Index at = 0;
    if constexpr (kWidest > 1) {
      for (; at + kWidest * kLanes<T> <= width; at += kWidest * kLanes<T>) {
        store_all(to + at, in.template apply<kWidest>(f, at));
      }
    }
    for (; at + kLanes<T> <= width || (kWidest == 1 && at < width); at += kLanes<T>) {
      const Vec<T> value = in.template apply<1>(f, at)[0];
      kWidest == 1 ? store_within(to + at, value, width - at) : store(to + at, value);
    }
    if (kWidest > 1 && at < width) {
      store(to + at, in.template apply<1>(f, at)[0], Part{int(width - at)});
    }
  }
}

// The values that a reduction combines: its input, or the product of its two inputs.
template <int kInputs>
struct Terms {
  template <class V>
  JAXRNN_INLINE V operator()(const V& a, const V& b, const V&, const V&) const {
    return kInputs == 1 ? a : a * b;
  }
};

// Reduces each line to one value. `neutral` changes nothing under `join`.
template <class T, int kInputs, class Join>
JAXRNN_INLINE void reduce_lines(const Sweep& s, Vec<T> neutral, Join join) {
  Lines<T, kInputs, 0> in(s);
  const Index width = s.width;
  Vec<Int<T>> lanes;
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
  for (Index line = 0; line < s.count; ++line, in.next()) {
    Vec<T> total = neutral, other = neutral;
    Index at = 0;
    for (; at + 2 * kLanes<T> <= width; at += 2 * kLanes<T>) {
      const auto terms = in.template apply<2>(Terms<kInputs>{}, at);
      total = join(total, terms[0]), other = join(other, terms[1]);
    }
    for (; at < width; at += kLanes<T>) {
      const Vec<T> terms = in.template apply<1>(Terms<kInputs>{}, at)[0];
      total = join(total, lanes < Int<T>(width - at) ? terms : neutral);
    }
    total = fold_lanes<T>(join(total, other), join);
    std::memcpy(s.data[0] + line * s.strides[0], &total, sizeof(T));
  }
}

// Reduces all lines to one line.
template <class T, int kInputs, unsigned kScalars, int kCount = 4, class Join>
JAXRNN_INLINE void fold_lines(const Sweep& s, Join join, Index at = 0) {
  using V = Bundle<T, kCount>;
  T* to = reinterpret_cast<T*>(s.data[0]);
  for (; kCount == 1 ? at < s.width : at + kCount * kLanes<T> <= s.width;
       at += kCount * kLanes<T>) {
    Lines<T, kInputs, kScalars> in(s);
    V total = in.template apply<kCount>(Terms<kInputs>{}, at);
    for (Index left = s.count - 1; left > 0; --left) {
      in.next();
      const V terms = in.template apply<kCount>(Terms<kInputs>{}, at);
      total = V::of([&](int i) JAXRNN_LAMBDA { return join(total[i], terms[i]); });
    }
    kCount == 1 ? store_within(to + at, total[0], s.width - at) : store_all(to + at, total);
  }
  if constexpr (kCount > 1) fold_lines<T, kInputs, kScalars, kCount / 2>(s, join, at);
}

// Walks along each line a value at a time, with any strides: result = join(result before, value).
template <class T, class Join>
JAXRNN_INLINE void scan_lines(const Sweep& s, Join join) {
  const Index width = s.width, to_step = s.steps[0], from_step = s.steps[1];
  for (Index line = 0; line < s.count; ++line) {
    T* to = reinterpret_cast<T*>(s.data[0] + line * s.strides[0]);
    const T* from = reinterpret_cast<const T*>(s.data[1] + line * s.strides[1]);
    Vec<T> total{};
    for (Index at = 0; at < width; ++at) {
      const Vec<T> value = splat_bits(from + at * from_step);
      total = at == 0 ? value : join(total, value);
      std::memcpy(to + at * to_step, &total, sizeof(T));
    }
  }
}

}  // namespace jaxrnn
