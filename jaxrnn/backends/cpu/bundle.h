// Several vectors worked on in step. An activation is one long chain of dependent instructions, and
// a CPU looks too short a way ahead to overlap many such chains unless they come interleaved.
#pragma once

#include "vector.h"

namespace jaxrnn {

template <class T, int kCount>
struct Bundle {
  Vec<T> vectors[kCount];

  Bundle() = default;
  JAXRNN_INLINE Bundle(T value) : Bundle(of([=](int) JAXRNN_LAMBDA { return splat(value); })) {}

  // The bundle of make(0), make(1), ...
  template <class Make>
  static JAXRNN_INLINE Bundle of(Make make) {
    Bundle bundle;
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) bundle.vectors[i] = make(i);
    return bundle;
  }

  JAXRNN_INLINE Vec<T> operator[](int i) const { return vectors[i]; }

#define JAXRNN_OPERATOR(op)                                                   \
  friend JAXRNN_INLINE Bundle operator op(const Bundle& a, const Bundle& b) { \
    return of([&](int i) JAXRNN_LAMBDA { return a[i] op b[i]; });             \
  }
  JAXRNN_OPERATOR(+)
  JAXRNN_OPERATOR(-)
  JAXRNN_OPERATOR(*)
  JAXRNN_OPERATOR(/)
#undef JAXRNN_OPERATOR

  JAXRNN_INLINE Bundle& operator+=(const Bundle& other) { return *this = *this + other; }
};

}  // namespace jaxrnn
