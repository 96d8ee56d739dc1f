// The innermost loop of every product: a tile of the result, held in registers.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "halves.h"

namespace jaxrnn {

// Where the CPU multiplies bfloat16, each 32-bit lane of both operands holds a *pair* of
// consecutive terms of the sum, and one instruction adds both products.
#if defined(__AVX512BF16__) || defined(JAXRNN_EMULATE_AVX512)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

JAXRNN_INLINE Vec<float> add_pairs(Vec<float> sum, std::uint32_t a, Vec<float> b) {
  const Words left = Words{} + a, right = bit_cast<Words>(b);
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(left), bit_cast<__m512bh>(right));
#else
  sum += bit_cast<Vec<float> >(left & 0xffff0000) * bit_cast<Vec<float> >(right & 0xffff0000);
  return sum + bit_cast<Vec<float> >(left << 16) * bit_cast<Vec<float> >(right << 16);
#endif
}

// c = base + a b, with strides in elements, for `bands` tiles down and `strips` across. A *panel*
// of b is one vector of columns.
template <class T>
struct Tiles {
  Index depth, bands, strips;
  const T* a;
  Index a_row, a_step;
  const T* b;
  Index b_panel, b_step;
  T* c;
  Index c_row;
  const T* base;  // null for zero; may be c itself
  Index base_row;
  bool from_end;  // whether the last strip comes first
};

// Each lane owns one sum and adds its terms in order, so a result does not depend on the tile that
// it falls in.
template <class T, bool kPairs, int kRows, int kPanels>
JAXRNN_INLINE void one_tile(const Tiles<T>& t, const T* a, const T* b, T* c, const T* base) {
  Vec<T> sums[kRows][kPanels] = {};
  const Index a_row = t.a_row, a_step = t.a_step, b_panel = t.b_panel, b_step = t.b_step;
  if (t.depth < 1) __builtin_unreachable();
  if (base == c) {  // a running sum, such as a weight's gradient, has often left the cache
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) prefetch(c + r * t.c_row, kPanels * kVectorBytes);
  }
#pragma GCC unroll 4
  for (Index left = t.depth; left > 0; --left, a += a_step, b += b_step) {
    Vec<T> columns[kPanels];
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) columns[p] = load(b + p * b_panel);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) {
        if constexpr (kPairs) {
          sums[r][p] = add_pairs(sums[r][p], bit_cast<std::uint32_t>(a[r * a_row]), columns[p]);
        } else {
          sums[r][p] += a[r * a_row] * columns[p];
        }
      }
    }
  }

  if (base) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r, base += t.base_row) {
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) sums[r][p] += load(base + p * kLanes<T>);
    }
  }
  const Index c_row = t.c_row;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c += c_row) {
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) store(c + p * kLanes<T>, sums[r][p]);
  }
}

// Not inlined: the sums then stay in registers.
template <class T, bool kPairs, int kRows, int kPanels>
__attribute__((noinline)) void run_tiles(const Tiles<T>& t) {
  for (Index strip = 0; strip < t.strips; ++strip) {
    const Index p = (t.from_end ? t.strips - 1 - strip : strip) * kPanels;
    for (Index band = 0; band < t.bands; ++band) {
      const Index r = band * kRows;
      const T *a = t.a + r * t.a_row, *b = t.b + p * t.b_panel;
      const T* base = t.base ? t.base + r * t.base_row + p * kLanes<T> : nullptr;
      T* c = t.c + r * t.c_row + p * kLanes<T>;
      one_tile<T, kPairs, kRows, kPanels>(t, a, b, c, base);
    }
  }
}

constexpr int kMostRows = 6, kMostPanels = 8;

// The sums, one row of b and one value of a must fit in the registers.
constexpr int most_panels(int rows) {
  return rows == 1 ? kMostPanels : std::min(kMostPanels, (kRegisters - 1) / (rows + 1));
}

template <class T>
using TileFunction = void (*)(const Tiles<T>&);

template <class T, bool kPairs, int... kShapes>
constexpr auto list_tiles(std::integer_sequence<int, kShapes...>) {
  return std::array<TileFunction<T>, sizeof...(kShapes)>{
      &run_tiles<T, kPairs, kShapes / kMostPanels + 1,
                 std::min(kShapes % kMostPanels + 1, most_panels(kShapes / kMostPanels + 1))>...};
}

template <class T, bool kPairs>
JAXRNN_INLINE TileFunction<T> tile_of(int rows, int panels) {
  static constexpr auto kTiles =
      list_tiles<T, kPairs>(std::make_integer_sequence<int, kMostRows * kMostPanels>{});
  return kTiles[(rows - 1) * kMostPanels + panels - 1];
}

}  // namespace jaxrnn
