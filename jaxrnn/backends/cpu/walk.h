// Walks a block of rows over their real steps. Step k is each row's k-th real step in the order
// run, so lengths, masks and reversal cost nothing beyond this file, and padding is never touched.
#pragma once

#include "plan.h"

namespace jaxrnn {

struct Chunk {
  Index end, rows;
};

struct Block {
  const Sequence* sequences;
  Index count;

  Index steps() const { return sequences[0].steps; }

  // How many rows have a step k.
  Index active(Index k) const {
    if (sequences[count - 1].steps > k) return count;
    return std::partition_point(sequences, sequences + count,
                                [k](const Sequence& s) { return s.steps > k; }) -
           sequences;
  }

  // The steps from k on that fit in a chunk of `most` rows.
  Chunk chunk(Index k, Index most) const {
    Index rows = 0;
    for (; k < steps() && rows + active(k) <= most; ++k) rows += active(k);
    return {k, rows};
  }
};

// Finds each row's successive real steps, as indices into the [steps] arrays.
class Cursors {
 public:
  Cursors(Arena& arena, Index rows) : next_(arena.take<Index>(rows)) {}

  void start(const Problem& p, Block block, bool from_end) {
    mask_ = p.mask;
    stride_ = from_end ? -p.inner : p.inner;
    for (Index r = 0; r < block.count; ++r) {
      const Index row = block.sequences[r].row;
      next_[r] = p.first_step(row) + (from_end ? p.length(row) - 1 : 0) * p.inner;
    }
  }

  // Must be called at most `steps` times for a row.
  Index advance(Index r) {
    Index at = next_[r];
    while (mask_ && !mask_[at]) at += stride_;
    next_[r] = at + stride_;
    return at;
  }

 private:
  Index* next_ = nullptr;
  const std::uint8_t* mask_ = nullptr;
  Index stride_ = 0;
};

// Zeroes the skipped steps of a slice's share of the rows, in every array of steps that is written.
inline void zero_skipped(const Problem& p, const Direction& d, Block block, int slice, int slices) {
  for (std::size_t buffer = 0; buffer < d.buffers.size(); ++buffer) {
    const BufferType& type = d.program.buffers[buffer];
    if (!type.written || type.extent != kSteps || type.width == 0) continue;
    for (Index r = slice; r < block.count; r += slices) {
      const auto [row, steps] = block.sequences[r];
      for (Index t = p.mask ? 0 : steps, first = p.first_step(row); t < p.time; ++t) {
        if (!p.is_real(row, t)) clear(d.entry(buffer, first + t * p.inner), type.entry_bytes());
      }
    }
  }
}

}  // namespace jaxrnn
