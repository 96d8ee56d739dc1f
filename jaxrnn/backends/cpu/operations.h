// The interpreter's arithmetic. operations.cc has the list.
#pragma once

#include <cstdint>
#include <string_view>

namespace jaxrnn {

using Index = std::int64_t;

constexpr int kMostOperands = 5;

// One call of an operation: `count` lines of `width` values. Operand 0 is the result. Up to a
// vector past the end of a line may be read, but nothing there is written.
struct Sweep {
  char* data[kMostOperands];
  Index strides[kMostOperands];  // from one line to the next, in bytes
  Index steps[2];                // within a line, in values, for an operand of the form 'a'
  Index count, width;
};

struct Operation {
  std::string_view name;
  // A letter for each operand, the result first: along a line, 'v' is contiguous, 's' is one
  // scalar, and 'a' has any stride.
  std::string_view forms;
  bool folds;  // whether all lines are reduced to one
  void (*run)(const Sweep&);
};

// An opcode is the FNV-1a hash of a name, so that it keeps its meaning when the list changes.
constexpr std::int32_t opcode(std::string_view name) {
  std::uint32_t hash = 2166136261u;
  for (char letter : name) hash = (hash ^ std::uint8_t(letter)) * 16777619u;
  return std::int32_t(hash >> 1);
}

struct Operations {
  const Operation* list;
  Index count;
};

// All operations on values of the type T.
template <class T>
Operations operations();

}  // namespace jaxrnn
