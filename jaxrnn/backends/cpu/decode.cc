// Reads a program from words, and trusts none of them.

#include <algorithm>
#include <unordered_map>

#include "program.h"
#include "vector.h"

namespace jaxrnn {
namespace {

constexpr Index kLargest = 1 << 28;     // of any size, offset or stride
constexpr Index kTileBytes = 20 << 10;  // of the first-level cache, for the rows of a tile

const Operation* find_operation(bool wide, std::int32_t code) {
  using Table = std::unordered_map<std::int32_t, const Operation*>;
  const auto index = [](Operations all) {
    auto* table = new Table;  // never destroyed: a call may be running while the process exits
    for (Index i = 0; i < all.count; ++i) table->emplace(opcode(all.list[i].name), &all.list[i]);
    return table;
  };
  static const Table* const kTables[] = {index(operations<float>()), index(operations<double>())};
  const auto found = kTables[wide]->find(code);
  require(found != kTables[wide]->end(), "an opcode is unknown");
  return found->second;
}

class Decoder {
 public:
  Decoder(const std::int32_t* words, Index count) : next_(words), left_(count) {}

  std::vector<Program> programs() {
    std::vector<Program> all(read(1, 2));
    for (Program& program : all) {
      p_ = &program;
      program.wide = read(0, 1);
      program.reverse = read(0, 1);
      read_tables();
      read_instructions();
    }
    require(left_ == 0, "the program has words after its end");
    return all;
  }

 private:
  Index read(Index low = 0, Index high = kLargest) {
    require(left_-- > 0, "the program ends too soon");
    const Index word = *next_++;
    require(low <= word && word <= high, "a word of the program is out of range");
    return word;
  }

  // The length of a table, each of whose entries takes a word at least.
  Index read_count() { return read(0, left_); }

  template <class Entry>
  Index read_index(const std::vector<Entry>& table) {
    return read(0, Index(table.size()) - 1);
  }

  Type value_type() const { return p_->wide ? kFloat64 : kFloat32; }
  Index lanes() const { return kVectorBytes / p_->value_bytes(); }

  Type read_rounding() {
    const Type type = Type(read(0, kFloat16));
    require(type == value_type() || (!p_->wide && type != kFloat64), "a matrix has the wrong type");
    return type;
  }

  void check_matrix(Index index, bool written, Index last, bool may_be_half = false) const {
    const BufferType& buffer = p_->buffers[index];
    const bool readable = buffer.type == value_type() || (may_be_half && is_half(buffer.type));
    require(buffer.extent == kMembers && readable && buffer.written == written,
            "a matrix is in the wrong kind of buffer");
    require(last < buffer.width, "a matrix reaches past its buffer");
  }

  void read_tables() {
    p_->buffers.resize(read_count());
    for (BufferType& b : p_->buffers) {
      b = {Extent(read(0, kExtents - 1)), Type(read(0, kTypes - 1)), read(), bool(read(0, 1))};
      require(p_->wide ? !is_half(b.type) : kTypeBytes[b.type] <= 4,
              "a buffer's type does not fit the values");
    }
    p_->registers.resize(read_count());
    for (Register& r : p_->registers) r = {Space(read(0, kSpaces - 1)), read(1)};
    p_->matrices.resize(read_count());
    for (Matrix& m : p_->matrices) {
      m = {read_index(p_->buffers), read(), read(1), read(1), read(1), read(1), read_rounding()};
      require(m.term_stride == 1 || m.column_stride == 1, "a matrix has no contiguous axis");
      require(m.terms * m.columns <= kLargest, "a matrix is too large");
      const bool rounds = m.type != value_type() && m.type != p_->buffers[m.buffer].type;
      check_matrix(m.buffer, false,
                   m.offset + (m.terms - 1) * m.term_stride + (m.columns - 1) * m.column_stride,
                   m.column_stride == 1 && !rounds);
    }
    p_->gradients.resize(read_count());
    for (Gradient& g : p_->gradients) {
      g = {read_index(p_->buffers), read(), read(1), read(1), read_rounding()};
      check_matrix(g.buffer, true, g.offset + g.terms * g.columns - 1);
    }
    const Index words = read_count();
    require(words <= left_, "the program ends too soon");
    p_->data = next_, data_values_ = words * 4 / p_->value_bytes();
    next_ += words, left_ -= words;
  }

  void read_instructions() {
    const Index count = read_count();
    Index section = kSetup;
    for (Index at = 0; at < count; ++at) {
      section = read(section, kSections - 1);
      const Instruction& ins = p_->instructions.emplace_back(read_instruction(Section(section)));
      const bool by_columns = ins.kind == Kind::kProduct || ins.kind == Kind::kSum;
      std::vector<Phase>& phases = p_->phases[section];
      const bool after_a_meeting = read(0, 1);
      if (phases.empty() || after_a_meeting || phases.back().by_columns != by_columns) {
        phases.push_back({at, at, by_columns, 0});
      }
      ++phases.back().end;
    }
    std::vector<Index> last_use(p_->registers.size(), -1);
    for (std::vector<Phase>& phases : p_->phases) {
      for (Phase& phase : phases) phase.tile_rows = tile_rows(phase, last_use);
    }
  }

  Index tile_rows(const Phase& phase, std::vector<Index>& last_use) const {
    Index values = 1;
    for (Index at = phase.begin; at < phase.end; ++at) {
      const Instruction& ins = p_->instructions[at];
      for (int i = 0; i < ins.count; ++i) {
        const Index reg = ins.operands[i].reg;
        if (last_use[reg] != phase.begin && p_->registers[reg].space != kShared) {
          values += p_->registers[reg].width;
        }
        last_use[reg] = phase.begin;
      }
    }
    return std::clamp<Index>(kTileBytes / (values * p_->value_bytes()), 1, kMostTileRows);
  }

  Instruction read_instruction(Section section) {
    Instruction ins{};
    const std::int32_t code = read(0, INT32_MAX);
    for (Index& length : ins.shape) length = read(1);
    require(ins.shape[0] * ins.shape[1] <= kLargest &&
                ins.shape[0] * ins.shape[1] * ins.shape[2] <= 8 * kLargest,
            "an instruction is too large");
    ins.index = read(), ins.offset = read(), ins.count = read(1, kMostOperands);
    for (int i = 0; i < ins.count; ++i) {
      Operand& operand = ins.operands[i];
      operand.reg = read_index(p_->registers), operand.offset = read();
      for (Index& stride : operand.strides) stride = read(-kLargest);
      check_space(section, p_->registers[operand.reg].space);
    }
    switch (code) {
      case opcode("constant"):
        return check_transfer(ins, section, Kind::kConstant);
      case opcode("load"):
        return check_transfer(ins, section, Kind::kLoad);
      case opcode("store"):
        return check_transfer(ins, section, Kind::kStore);
      case opcode("product"):
        return check_product(ins, section);
      case opcode("sum"):
        return check_sum(ins, section);
      default:
        return check_operation(ins, section, find_operation(p_->wide, code));
    }
  }

  static void check_space(Section section, Space space) {
    const bool of_a_block = section == kStart || section == kStep || section == kEnd;
    const bool of_a_chunk = section == kBefore || section == kStep || section == kAfter;
    require(space == kShared || (space == kBlock   ? of_a_block
                                 : space == kChunk ? of_a_chunk
                                                   : section != kSetup),
            "a register does not exist in its instruction's section");
  }

  void check_written(Section section, const Operand& operand) const {
    require(section == kSetup || p_->registers[operand.reg].space != kShared,
            "a shared register is written after the setup");
  }

  // A register is followed by spare values, up to a whole number of vectors.
  void check_bounds(const Operand& operand, Index n0, Index n1, Index n2) const {
    Index low = operand.offset, high = operand.offset;
    const Index shape[] = {n0, n1, n2};
    for (int axis = 0; axis < 3; ++axis) {
      const Index reach = (shape[axis] - 1) * operand.strides[axis];
      (reach < 0 ? low : high) += reach;
    }
    require(low >= 0 && high < round_up(p_->registers[operand.reg].width, lanes()),
            "an operand reaches past its register");
  }

  // An operand of a product or a sum: rows of `width` contiguous values.
  void check_lines(const Instruction& ins, int i, Index width) const {
    const Operand& operand = ins.operands[i];
    require(operand.strides[2] == 1 && p_->registers[operand.reg].space != kTile,
            "a product's operand is strided, or is in a tile");
    check_bounds(operand, 1, ins.shape[1], width);
  }

  Instruction check_operation(Instruction ins, Section section, const Operation* operation) const {
    ins.kind = Kind::kOperation, ins.operation = operation;
    require(Index(operation->forms.size()) == ins.count, "an operation has the wrong operands");
    check_written(section, ins.operands[0]);
    for (int i = 0; i < ins.count; ++i) {
      const char form = operation->forms[i];
      require(form == 'a' || ins.operands[i].strides[2] == (form == 'v'),
              "an operand has the wrong stride");
      if (i > 0) check_bounds(ins.operands[i], ins.shape[0], ins.shape[1], ins.shape[2]);
    }
    // `index` says that the values after each line of the result may be overwritten.
    if (ins.index && operation->forms[0] == 'v') ins.shape[2] = round_up(ins.shape[2], lanes());
    check_bounds(ins.operands[0], ins.shape[0], ins.shape[1], ins.shape[2]);
    return ins;
  }

  Instruction check_transfer(Instruction ins, Section section, Kind kind) const {
    ins.kind = kind;
    require(ins.count == 1 && ins.operands[0].strides[2] == 1, "a transfer has the wrong operands");
    check_bounds(ins.operands[0], 1, 1, ins.shape[2]);
    if (kind != Kind::kStore) check_written(section, ins.operands[0]);
    if (kind == Kind::kConstant) {
      require(section == kSetup && ins.offset + ins.shape[2] <= data_values_,
              "a constant is outside the setup, or reaches past the data");
      return ins;
    }
    require(ins.index < Index(p_->buffers.size()), "a buffer is unknown");
    const BufferType& buffer = p_->buffers[ins.index];
    const bool fits = buffer.extent == kMembers ? section == kSetup && kind == Kind::kLoad
                      : buffer.extent == kRows  ? section == kStart || section == kEnd
                                                : section >= kBefore && section <= kAfter;
    require(fits && buffer.written == (kind == Kind::kStore), "a buffer is used in the wrong way");
    require(ins.offset + ins.shape[2] <= buffer.width, "a transfer reaches past its buffer");
    return ins;
  }

  Instruction check_product(Instruction ins, Section section) const {
    ins.kind = Kind::kProduct;
    require(ins.index < Index(p_->matrices.size()) && (ins.count == 2 || ins.count == 3) &&
                section != kSetup,
            "a product has the wrong operands");
    const Matrix& matrix = p_->matrices[ins.index];
    check_written(section, ins.operands[0]);
    check_lines(ins, 0, round_up(matrix.columns, lanes()));
    check_lines(ins, 1, matrix.terms);
    if (ins.count == 3) check_lines(ins, 2, matrix.columns);
    return ins;
  }

  Instruction check_sum(Instruction ins, Section section) const {
    ins.kind = Kind::kSum;
    require(ins.index < Index(p_->gradients.size()) && section == kAfter,
            "a sum has no gradient, or is in the wrong section");
    const Gradient& gradient = p_->gradients[ins.index];
    require(ins.count == 2 || (ins.count == 1 && gradient.terms == 1),
            "a sum has the wrong operands");
    check_lines(ins, 0, gradient.columns);
    if (ins.count == 2) check_lines(ins, 1, gradient.terms);
    return ins;
  }

  const std::int32_t* next_;
  Index left_, data_values_ = 0;
  Program* p_ = nullptr;
};

}  // namespace

std::vector<Program> decode(const std::int32_t* words, Index count) {
  return Decoder(words, count).programs();
}

}  // namespace jaxrnn
