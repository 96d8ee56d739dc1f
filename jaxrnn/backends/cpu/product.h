// Matrix products: weights packed once per call, and tiles ordered for the caches.
#pragma once

#include "memory.h"
#include "tile.h"

namespace jaxrnn {

struct Range {
  Index begin = 0, size = 0;
};

// A left operand. One of its strides is 1.
template <class T>
struct Left {
  const T* data;
  Index row, step;

  static Left by_rows(Rows<T> rows, Index first = 0, Index column = 0) {
    return {rows[first] + column, rows.stride, 1};
  }
  static Left transposed(Rows<T> rows) { return {rows.data, 1, rows.stride}; }
};

// A right operand, readable in whole panels. With pairs, a step covers two terms.
template <class T>
struct Right {
  T* data = nullptr;
  Index terms = 0, panels = 0, panel = 0, step = 0;
};

// The products of one slice of work, under the call's precision rule.
template <class T>
class Multiplier {
 public:
  Multiplier() = default;

  // `most_left` and `most_right` bound the operands that are not weights, as (rows, width).
  Multiplier(Carver& carver, Storage storage, Index rows, Index most_left, Index most_right)
      : storage_(storage) {
    if (!pairs()) return;
    left_ = carver.take<T>((rows + 1) * spread<T>(most_left));
    right_ = reserve(carver, rows, most_right);
  }

  Right<T> reserve(Carver& carver, Index terms, Index columns) const {
    const Index panels = ceil_div(columns, kLanes<T>), panel = spread<T>(steps(terms) * kLanes<T>);
    return {carver.take<T>(panels * panel), terms, panels, panel, kLanes<T>};
  }

  // Packs the columns `units` of each of `blocks` blocks, side by side without gaps.
  void pack(const T* matrix, Index stride, Index block_width, int blocks, Range units,
            const Right<T>& to) const {
    // A few rows at a time: both sides then move whole cache lines.
    constexpr Index kBand = 16;
    for (Index band = 0; band < to.terms; band += kBand) {
      const Index end = std::min(to.terms, band + kBand);
      Index block = 0, unit = 0;
      for (Index p = 0; p < to.panels; ++p) {
        if (unit + kLanes<T> <= units.size) {
          const T* from = matrix + block * block_width + units.begin + unit;
          put(to, p, band, end, [=](Index k) JAXRNN_LAMBDA { return load(from + k * stride); });
          unit += kLanes<T>;
          if (unit == units.size) unit = 0, ++block;
          continue;
        }
        T gathered[kBand][kLanes<T>] = {};
        for (int lane = 0; lane < kLanes<T> && block < blocks; ++lane) {
          const T* from = matrix + block * block_width + units.begin + unit;
          for (Index k = band; k < end; ++k) gathered[k - band][lane] = from[k * stride];
          if (++unit == units.size) unit = 0, ++block;
        }
        put(to, p, band, end, [&](Index k) JAXRNN_LAMBDA { return load(gathered[k - band]); });
      }
    }
  }

  // Packs the transpose of the rows `units`.
  void pack_transposed(const T* matrix, Index stride, Range units, const Right<T>& to) const {
    constexpr Index kBand = 64;
    for (Index p = 0; p < to.panels; ++p) {
      const Index lanes = std::min<Index>(kLanes<T>, units.size - p * kLanes<T>);
      T gathered[kBand][kLanes<T>] = {};
      for (Index band = 0; band < to.terms; band += kBand) {
        const Index end = std::min(to.terms, band + kBand);
        for (Index lane = 0; lane < lanes; ++lane) {
          const T* from = matrix + (units.begin + p * kLanes<T> + lane) * stride;
#pragma GCC unroll 8
          for (Index k = band; k < end; ++k) gathered[k - band][lane] = from[k];
        }
        put(to, p, band, end, [&](Index k) JAXRNN_LAMBDA { return load(gathered[k - band]); });
      }
    }
  }

  // The first `terms` rows of scratch as a right operand: in place, unless they must be paired.
  Right<T> borrow(Rows<T> rows, Index terms, Range columns) const {
    const Index panels = ceil_div(columns.size, kLanes<T>);
    if (!pairs()) return {rows.data + columns.begin, terms, panels, kLanes<T>, rows.stride};
    const Right<T> to{right_.data, terms, panels, right_.panel, right_.step};
    pack(rows.data, rows.stride, 0, 1, columns, to);
    return to;
  }

  // c = base + a b for `rows` rows. A base with stride 0 is one row for all; a null one is zero.
  void multiply(Left<T> a, Index rows, const Right<T>& b, Rows<T> c, Rows<T> base = {}) const {
    if (b.panels == 0) return;
    if constexpr (kCanPair) {
      if (pairs()) return run<true>(paired(a, rows, b.terms), rows, b, c, base);
    }
    run<false>(a, rows, b, c, base);
  }

 private:
  static constexpr bool kCanPair = kHasPairs && std::is_same_v<T, float>;

  bool pairs() const { return kCanPair && storage_ == Storage::kBFloat16; }
  Index steps(Index terms) const { return pairs() ? ceil_div(terms, 2) : terms; }

  static JAXRNN_INLINE Vec<float> pair(Vec<float> first, Vec<float> second) {
    return bit_cast<Vec<float>>(bfloat16_bits(first) >> 16 | bfloat16_bits(second));
  }

  // Writes the terms from `begin`, which is even, to `end` of one panel.
  template <class Term>
  JAXRNN_INLINE void put(const Right<T>& to, Index p, Index begin, Index end, Term term) const {
    T* panel = to.data + p * to.panel;
    if constexpr (kCanPair) {
      if (pairs()) {
        for (Index k = begin; k < end; k += 2) {
          store(panel + k / 2 * kLanes<T>, pair(term(k), k + 1 < end ? term(k + 1) : Vec<T>{}));
        }
        return;
      }
    }
    const Storage storage = storage_;
    for (Index k = begin; k < end; ++k) store(panel + k * kLanes<T>, round_to<T>(storage, term(k)));
  }

  Left<T> paired(Left<T> a, Index rows, Index terms) const {
    if (a.step == 1) {
      const Rows<T> to{left_, spread<T>(steps(terms))};
      for (Index r = 0; r < rows; ++r) {
        to[r][steps(terms) - 1] = 0;  // an odd count leaves half a pair
        Stored<T>{to[r], Storage::kBFloat16}.write(0, terms, a.data + r * a.row);
      }
      return Left<T>::by_rows(to);
    }
    const Rows<T> to{left_, spread<T>(rows)};
    for (Index k = 0; k < terms; k += 2) {
      const T* from = a.data + k * a.step;
      for_vectors<T>(rows, [&](Index at, auto n) JAXRNN_LAMBDA {
        const Vec<T> second = k + 1 < terms ? load(from + a.step + at, n) : Vec<T>{};
        store(to[k / 2] + at, pair(load(from + at, n), second));
      });
    }
    return Left<T>::transposed(to);
  }

  // `total` cut into the fewest pieces of at most `most`: `large` of `size`, the rest one less.
  struct Cut {
    Index pieces, size, large;
    Cut(unsigned total, unsigned most)
        : pieces((total + most - 1) / most),
          size((total - 1) / unsigned(pieces) + 1),
          large(total - pieces * (size - 1)) {}
  };

  // A strip of b stays in the first-level cache while all rows of a pass by it.
  template <bool kPairs>
  void run(Left<T> a, Index rows, const Right<T>& b, Rows<T> c, Rows<T> base) const {
    const Cut down(rows, kMostRows), across(b.panels, most_panels(down.size));
    const Index depth = steps(b.terms);
    const Index piece =
        down.pieces == 1 || depth <= kMostDepth ? depth : Cut(depth, kMostDepth).size;
    const bool small = depth * b.panels * kVectorBytes <= kFirstCache;

    for (Index k = 0; k < depth; k += piece, base = c) {
      const auto block = [&](Index r, Index height, Index bands, Index p, Index width,
                             Index strips) {
        if (bands == 0) return;
        const T* panels = b.data + k * b.step;
        tile_of<T, kPairs>(height, width)(
            {std::min(piece, depth - k), bands, strips, a.data + r * a.row + k * a.step, a.row,
             a.step, panels + p * b.panel, b.panel, b.step, c[r] + p * kLanes<T>, c.stride,
             base.data ? base[r] + p * kLanes<T> : nullptr, base.stride});
      };
      for (Index strip = 0, p = 0; strip < across.pieces;) {
        // Where the order cannot matter to the cache, one call does all strips of a width.
        const Index alike = strip < across.large ? across.large - strip : across.pieces - strip;
        const Index strips = small || down.pieces == 1 ? alike : 1;
        const Index width = across.size - (strip >= across.large);
        block(0, down.size, down.large, p, width, strips);
        block(down.large * down.size, down.size - 1, down.pieces - down.large, p, width, strips);
        strip += strips, p += strips * width;
      }
    }
  }

  static constexpr Index kMostDepth = 512, kFirstCache = 24 << 10;

  Storage storage_ = Storage::kFull;
  T* left_ = nullptr;
  Right<T> right_;
};

}  // namespace jaxrnn
