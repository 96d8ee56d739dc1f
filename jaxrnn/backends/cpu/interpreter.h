// Runs a program's instructions on one task's registers. loops.cc decides on which rows, and when.
#pragma once

#include "plan.h"
#include "transfer.h"

namespace jaxrnn {

// The rows on which a section runs.
struct RowsAt {
  Index count;
  Index in_chunk;        // where the first lies in the chunk; in the block, it is the first
  const Index* entries;  // where each lies in the buffers that the section reads and writes
};

template <class T>
class Interpreter {
 public:
  Interpreter(const Problem& p, int direction, const Plan& plan, Arena& arena)
      : direction_(p.directions[direction]),
        program_(direction_.program),
        plan_(plan),
        way_(program_.reverse ? -p.inner : p.inner) {
    const Index rows[kSpaces] = {1, plan.block_rows, plan.chunk_rows, plan.tile_rows};
    // Each row has a spare vector, which an operation may read.
    const auto take = [&](const Register& r) {
      return arena.rows<T>(rows[r.space], r.width + kLanes<T>);
    };
    std::vector<Rows<T>> registers;
    registers.reserve(program_.registers.size());
    for (const Register& r : program_.registers) {
      registers.push_back(r.space == kTile ? Rows<T>{} : take(r));
    }
    ones_ = arena.take<T>(plan.chunk_rows);
    slices_.resize(plan.slices);
    for (int index = 0; index < plan.slices; ++index) {
      for (std::size_t r = 0; r < registers.size(); ++r) {
        if (program_.registers[r].space == kTile) registers[r] = take(program_.registers[r]);
      }
      reserve(slices_[index], index, arena);
      if (!arena.measures()) bind(slices_[index], registers);
    }
  }

  // Starts a task: packs a slice's columns of the matrices, and fills the shared registers.
  void begin(Index member, int slice) {
    Slice& s = slices_[slice];
    for (std::size_t i = 0; i < s.matrices.size(); ++i) {
      const Matrix& m = program_.matrices[i];
      auto& [columns, source, packed] = s.matrices[i];
      const Type type = program_.buffers[m.buffer].type;
      char* data = direction_.entry(m.buffer, member);
      data += (m.offset + columns.begin * m.column_stride) * kTypeBytes[type];
      source = {{data, storage_of(type)}, m.terms,           columns.size, m.term_stride,
                m.column_stride,          storage_of(m.type)};
      if (plan_.packs) s.multiplier.pack(source, packed);
    }
    for (Total& total : s.totals) total.started = false;
    if (slice > 0) return;
    std::fill_n(ones_, plan_.chunk_rows, T{1});
    for (const Phase& phase : program_.phases[kSetup]) run_tile(phase, s, {1, 0, &member}, 0, 1);
  }

  // Runs a slice's share of a phase.
  JAXRNN_INLINE void run(const Phase& phase, int slice, RowsAt rows) {
    Slice& s = slices_[slice];
    if (phase.by_columns) {
      for (Index at = phase.begin; at < phase.end; ++at) multiply(at, s, rows);
      return;
    }
    Index first = 0, end = rows.count;
    if (plan_.slices > 1) {
      first = ceil_div(rows.count * slice, plan_.slices);
      end = ceil_div(rows.count * (slice + 1), plan_.slices);
    }
    for (const Index most = std::min(phase.tile_rows, plan_.tile_rows); first < end;
         first += most) {
      run_tile(phase, s, rows, first, std::min(most, end - first));
    }
  }

  // Writes a slice's columns of the gradients, summed over a member's groups of rows in their
  // order.
  template <class Group>
  void finish(Index member, int slice, Index groups, Group group) const {
    for (std::size_t i = 0; i < program_.gradients.size(); ++i) {
      const Gradient& g = program_.gradients[i];
      const Range columns = slices_[slice].totals[i].columns;
      T* to = reinterpret_cast<T*>(direction_.entry(g.buffer, member)) + g.offset + columns.begin;
      for (Index r = 0; r < g.terms; ++r, to += g.columns) {
        clear(to, columns.size);
        for (Index index = 0; index < groups; ++index) {
          const Total& total = group(index).slices_[slice].totals[i];
          if (total.started) add(total.sums[r], columns.size, to);
        }
      }
    }
  }

 private:
  // An operand's first row, and the bytes to its next.
  struct Address {
    char* data;
    Index stride;
    Space space;
  };
  struct Bound {
    Address operands[kMostOperands];
  };
  struct Weights {
    Range columns;
    Source<T> source;
    Right<T> packed;
  };
  struct Total {
    Range columns;
    Rows<T> sums;
    bool started;
  };
  struct alignas(kCacheLine) Slice {
    std::vector<Bound> instructions;
    std::vector<Weights> matrices;
    std::vector<Total> totals;
    Multiplier<T> multiplier;
    Rows<T> sums;  // of a product whose matrix is not packed
  };

  void reserve(Slice& s, int index, Arena& arena) const {
    // Narrow matrices, such as those of heads, go to the slices in turn.
    const auto share = [&](Index columns, std::size_t turn) {
      return plan_.share_of<T>(columns, (index + turn) % plan_.slices);
    };
    Index widest_pair = 0, widest = 0;
    s.matrices.reserve(program_.matrices.size());
    for (const Matrix& m : program_.matrices) {
      const Range columns = share(m.columns, s.matrices.size());
      Weights& weights = s.matrices.emplace_back(Weights{columns, {}, {}});
      widest = std::max(widest, columns.size);
      if (!plan_.packs) continue;
      weights.packed = Multiplier<T>::reserve(arena, storage_of(m.type), m.terms, columns.size);
      if (m.type == kBFloat16) widest_pair = std::max(widest_pair, m.terms);
    }
    for (const Gradient& g : program_.gradients) {
      const Range columns = share(g.columns, s.totals.size());
      s.totals.push_back({columns, arena.rows<T>(g.terms, columns.size), false});
      if (g.type == kBFloat16) widest_pair = std::max({widest_pair, g.terms, g.columns});
    }
    s.multiplier = Multiplier<T>(arena, plan_.chunk_rows, widest_pair);
    if (!plan_.packs) s.sums = arena.rows<T>(Plan::kMostUnpackedRows, widest);
  }

  void bind(Slice& s, const std::vector<Rows<T>>& registers) const {
    s.instructions.reserve(program_.instructions.size());
    for (const Instruction& ins : program_.instructions) {
      Bound& bound = s.instructions.emplace_back();
      for (int i = 0; i < ins.count; ++i) {
        const Rows<T> rows = registers[ins.operands[i].reg];
        const Space space = program_.registers[ins.operands[i].reg].space;
        bound.operands[i] = {reinterpret_cast<char*>(rows.data + ins.operands[i].offset),
                             space == kShared ? 0 : rows.stride * Index(sizeof(T)), space};
      }
    }
  }

  // Runs a phase on `count` of the rows, from `first` on.
  void run_tile(const Phase& phase, Slice& s, RowsAt rows, Index first, Index count) {
    const Index row_in[kSpaces] = {0, first, rows.in_chunk + first, 0};
    const Instruction* ins = &program_.instructions[phase.begin];
    const Bound* bound = &s.instructions[phase.begin];
    Sweep sweep;
    for (Index left = phase.end - phase.begin; left > 0; --left, ++ins, ++bound) {
      for (int i = 0; i < ins->count; ++i) {
        const Address& operand = bound->operands[i];
        sweep.data[i] = operand.data + row_in[operand.space] * operand.stride;
        sweep.strides[i] = operand.stride;
      }
      sweep.count = count, sweep.width = ins->shape[2];
      if (ins->kind != Kind::kOperation) {
        move(*ins, sweep, rows.entries + first);
        continue;
      }
      sweep.steps[0] = ins->operands[0].strides[2], sweep.steps[1] = ins->operands[1].strides[2];
      if (ins->shape[0] * ins->shape[1] == 1 && !ins->operation->folds) {
        ins->operation->run(sweep);  // each row is a line
      } else {
        run_within_rows(*ins, sweep);
      }
    }
  }

  static void run_within_rows(const Instruction& ins, const Sweep& rows) {
    constexpr Index kBytes = sizeof(T);
    Sweep sweep = rows;
    sweep.count = ins.shape[1];
    for (int i = 0; i < ins.count; ++i) sweep.strides[i] = ins.operands[i].strides[1] * kBytes;
    for (Index r = 0; r < rows.count; ++r) {
      for (Index n = 0; n < ins.shape[0]; ++n) {
        for (int i = 0; i < ins.count; ++i) {
          sweep.data[i] =
              rows.data[i] + r * rows.strides[i] + n * ins.operands[i].strides[0] * kBytes;
        }
        ins.operation->run(sweep);
      }
    }
  }

  JAXRNN_INLINE void move(const Instruction& ins, const Sweep& sweep, const Index* entries) const {
    if (ins.kind == Kind::kConstant) {
      const char* data = reinterpret_cast<const char*>(program_.data);
      std::memcpy(sweep.data[0], data + ins.offset * sizeof(T), sweep.width * sizeof(T));
      return;
    }
    const BufferType& type = program_.buffers[ins.index];
    const Buffer& buffer = direction_.buffers[ins.index];
    const Index bytes = buffer.bytes == type.entry_bytes() ? 0 : type.entry_bytes();
    char* data = buffer.data + ins.offset * kTypeBytes[type.type];
    const Index ahead = type.extent >= kSteps ? way_ * bytes : 0;
    if (ins.kind == Kind::kLoad) {
      transfer<T, true>(type.type, data, bytes, entries, ahead, sweep.data[0], sweep.strides[0],
                        sweep.count, sweep.width);
    } else {
      transfer<T, false>(type.type, data, bytes, entries, ahead, sweep.data[0], sweep.strides[0],
                         sweep.count, sweep.width);
    }
  }

  // A product or a sum, on a slice's columns.
  JAXRNN_INLINE void multiply(Index at, Slice& s, RowsAt rows) {
    const Instruction& ins = program_.instructions[at];
    const Index lines = ins.shape[1];
    // One call takes the same line of every row, or all lines of one row if those are more.
    const bool within =
        ins.kind == Kind::kProduct && lines > rows.count && lines <= plan_.chunk_rows;
    const Index height = within ? lines : rows.count;
    for (Index n = 0; n < (within ? rows.count : lines); ++n) {
      const auto operand = [&](int i, Index column) JAXRNN_LAMBDA -> Rows<T> {
        if (i >= ins.count) return {};
        const Address& a = s.instructions[at].operands[i];
        const Index row = a.stride / Index(sizeof(T)), line = ins.operands[i].strides[1];
        T* first = reinterpret_cast<T*>(a.data) + (a.space == kChunk ? rows.in_chunk * row : 0);
        return {first + n * (within ? row : line) + column, within ? line : row};
      };
      if (ins.kind == Kind::kProduct) {
        auto& [columns, source, packed] = s.matrices[ins.index];
        const Rows<T> to = operand(0, columns.begin), base = operand(2, columns.begin);
        if (plan_.packs) {
          s.multiplier.multiply(Left<T>::by_rows(operand(1, 0)), height, packed, to, base);
          packed.from_end ^= true;  // the next product starts with what is still in the cache
        } else {
          s.multiplier.multiply_in_place(operand(1, 0), height, source, to, base, s.sums);
        }
        continue;
      }
      const Gradient& g = program_.gradients[ins.index];
      Total& total = s.totals[ins.index];
      const Left<T> left =
          ins.count == 2 ? Left<T>::transposed(operand(1, 0)) : Left<T>{ones_, 0, 1};
      const Right<T> right = s.multiplier.borrow(
          storage_of(g.type), operand(0, total.columns.begin), height, total.columns.size);
      s.multiplier.multiply(left, g.terms, right, total.sums,
                            total.started ? total.sums : Rows<T>{});
      total.started = true;
    }
  }

  const Direction& direction_;
  const Program& program_;
  const Plan& plan_;
  const Index way_;  // from a step's entry to that of the next step to be run
  T* ones_;
  std::vector<Slice> slices_;
};

}  // namespace jaxrnn
