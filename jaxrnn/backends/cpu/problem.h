// A call whose buffers have been checked against its programs.
#pragma once

#include <algorithm>

#include "call.h"
#include "program.h"

namespace jaxrnn {

struct Direction {
  const Program& program;
  std::vector<Buffer> buffers;  // in the order of the program's

  // One buffer's entry for a member, a row or a step. Members may all share one entry.
  char* entry(Index buffer, Index at) const {
    const Index bytes = program.buffers[buffer].entry_bytes();
    return buffers[buffer].data + (buffers[buffer].bytes == bytes ? 0 : at * bytes);
  }
};

struct Problem : Sizes {
  const std::int32_t* lengths = nullptr;  // optional; any value is safe
  const std::uint8_t* mask = nullptr;     // optional
  std::vector<Direction> directions;

  // Rows count through all members. A row's step t is the entry first_step(row) + t * inner.
  Index first_step(Index row) const { return row / inner * inner * time + row % inner; }

  Index length(Index row) const {
    return lengths ? std::clamp<Index>(lengths[row], 0, time) : time;
  }

  bool is_real(Index row, Index t) const {
    return t < length(row) && (!mask || mask[first_step(row) + t * inner]);
  }
};

}  // namespace jaxrnn
