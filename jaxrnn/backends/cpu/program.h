// A program for the interpreter, as decode.cc has checked it. _bytecode.py writes it.
//
// A *register* holds one array of values for each row. An instruction loops over the rows, and
// within a row over up to three axes, on which each operand has strides of its own.
#pragma once

#include <stdexcept>
#include <vector>

#include "operations.h"

namespace jaxrnn {

// When an instruction runs. A *block* is a group of rows that go through time together, and a
// *chunk* is the rows of several consecutive steps of a block.
enum Section { kSetup, kStart, kBefore, kStep, kAfter, kEnd, kSections };

// Which rows a register has. A tile is the few rows on which a run of instructions works at a time.
enum Space { kShared, kBlock, kChunk, kTile, kSpaces };

// What one entry of a buffer belongs to. Saved values are like steps, but padding is not zeroed.
enum Extent { kMembers, kRows, kSteps, kSaved, kExtents };

enum Type { kFloat32, kFloat64, kBFloat16, kFloat16, kInt32, kInt64, kBool, kTypes };

constexpr Index kTypeBytes[kTypes] = {4, 8, 2, 2, 4, 8, 1};

constexpr bool is_half(Type type) { return type == kBFloat16 || type == kFloat16; }

struct BufferType {
  Extent extent;
  Type type;
  Index width;
  bool written;

  Index entry_bytes() const { return width * kTypeBytes[type]; }
};

struct Register {
  Space space;
  Index width;
};

// A shared matrix within a buffer. One of its strides is 1.
struct Matrix {
  Index buffer, offset, terms, columns, term_stride, column_stride;
  Type type;  // to which it and the operands that it meets may be rounded
};

// A dense matrix within a buffer, which is a sum over all rows and steps.
struct Gradient {
  Index buffer, offset, terms, columns;
  Type type;
};

struct Operand {
  Index reg, offset, strides[3];
};

enum class Kind {
  kOperation,  // operands: the result, then the operation's own
  kConstant,   // operand = the program's data from `offset` on
  kLoad,       // operand = buffer `index` from `offset` on
  kStore,      // the reverse
  kProduct,    // first operand = second times matrix `index`, plus the third if there is one
  kSum,        // gradient `index` += second operand (or ones), transposed, times the first
};

struct Instruction {
  Kind kind;
  const Operation* operation;
  Index shape[3];  // a product or a sum has only shape[1], a count of rows within each row
  Index index, offset;
  int count;
  Operand operands[kMostOperands];
};

// Consecutive instructions that threads divide in the same way, and so run without meeting.
struct Phase {
  Index begin, end;
  bool by_columns;  // otherwise by rows
  Index tile_rows;
};

struct Program {
  bool wide;  // whether values have 64 bits, and not 32
  bool reverse;
  std::vector<BufferType> buffers;
  std::vector<Register> registers;
  std::vector<Matrix> matrices;
  std::vector<Gradient> gradients;
  const std::int32_t* data;
  std::vector<Instruction> instructions;
  std::vector<Phase> phases[kSections];

  Index value_bytes() const { return wide ? 8 : 4; }
};

constexpr Index kMostTileRows = 32;

// Reads the programs of a call, one for each direction. They point into `words`. Whatever it
// accepts stays within its registers and buffers; otherwise it throws std::invalid_argument.
std::vector<Program> decode(const std::int32_t* words, Index count);

inline void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

}  // namespace jaxrnn
