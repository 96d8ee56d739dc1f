// Divides a call among threads. The division follows from the arguments and the pool's size alone,
// and it fixes the order of every sum, so results do not depend on timing.
//
// A *task* is a group of rows of one member and direction; tasks share nothing. A task may be cut
// further into *slices*, whose threads divide the columns of each product and the rows of all other
// work, and meet in between.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "problem.h"
#include "product.h"
#include "team.h"

namespace jaxrnn {

struct Sequence {
  Index row, steps;  // `steps` counts the real ones
};

struct Task {
  Index member;
  int direction;
  const Sequence* sequences;  // longest first, so those still running at any step come first
  Index count;
};

// The work of one step of one row, in vector multiply-adds, two of which take a cycle.
struct Costs {
  double recurrent = 0, hoisted = 0;  // products in the step, and those done a chunk at a time
  double other = 0;
  double weights = 0;    // vectors of matrices and of their gradients
  double exchanged = 0;  // cache lines that pass between slices
  double row_bytes[kSpaces] = {};
  Index meetings, lines = 1;  // phases of a step, and cache lines in the widest product's result

  explicit Costs(const Program& program) : meetings(program.phases[kStep].size()) {
    const double bytes = program.value_bytes(), lanes = kVectorBytes / bytes;
    for (const Register& r : program.registers) row_bytes[r.space] += r.width * bytes;
    const auto add_product = [&](auto matrix, Index count, double& total) {
      const double vectors = matrix.terms * std::ceil(matrix.columns / lanes);
      weights += vectors, total += count * vectors;
      exchanged += count * (matrix.terms + matrix.columns) * bytes / kCacheLine;
      lines = std::max(lines, ceil_div(matrix.columns * program.value_bytes(), kCacheLine));
    };
    for (Section section : {kBefore, kStep, kAfter}) {
      for (const Phase& phase : program.phases[section]) {
        for (Index at = phase.begin; at < phase.end; ++at) {
          const Instruction& ins = program.instructions[at];
          if (ins.kind == Kind::kSum) {
            add_product(program.gradients[ins.index], ins.shape[1], hoisted);
          } else if (ins.kind == Kind::kProduct) {
            add_product(program.matrices[ins.index], ins.shape[1],
                        section == kStep ? recurrent : hoisted);
          } else {
            other += kOperationCost * ins.shape[0] * ins.shape[1] * std::ceil(ins.shape[2] / lanes);
          }
        }
      }
    }
  }

 private:
  static constexpr double kOperationCost = 6;  // of an average instruction, on one vector
};

class Plan {
 public:
  int workers, slices = 1;
  Index groups = 1;  // tasks per member and direction, which are consecutive
  Index block_rows;  // rows that go through time together
  Index chunk_rows;  // steps of rows whose input products, or weight gradients, are done together
  Index tile_rows;   // the most rows that a run of instructions works on at a time
  bool packs;        // otherwise, no product has more than kMostUnpackedRows rows

  static constexpr Index kMostUnpackedRows = 8;

  Plan(const Problem& p, const Threads& threads)
      : batch_(p.batch), directions_(p.directions.size()) {
    Index steps = 0, longest = 0;
    std::vector<Sequence> sorted(p.members * p.batch);
    for (Index row = 0; row < p.members * p.batch; ++row) {
      Index count = p.length(row);
      for (Index t = 0; p.mask && t < p.length(row); ++t) count -= !p.is_real(row, t);
      sorted[row] = {row, count};
      steps += count, longest = std::max(longest, count);
    }
    const auto must_pack = [&](const Direction& d) { return needs_packing(p, d.program); };
    packs = std::any_of(p.directions.begin(), p.directions.end(), must_pack);
    const Costs costs(p.directions[0].program);
    divide(p, costs, threads, steps, longest);

    // Rows are dealt to and fro, which evens out the groups' steps.
    for (auto first = sorted.begin(); first != sorted.end(); first += batch_) {
      std::sort(first, first + batch_, [](const Sequence& a, const Sequence& b) {
        return a.steps != b.steps ? a.steps > b.steps : a.row < b.row;
      });
      for (Index group = 0; group < groups; ++group) {
        starts_.push_back(sequences_.size());
        for (Index round = 0; round * groups < batch_; ++round) {
          const Index at = round * groups + (round % 2 ? groups - 1 - group : group);
          if (at < batch_) sequences_.push_back(first[at]);
        }
      }
    }
    starts_.push_back(sequences_.size());

    const Index rows = ceil_div(batch_, groups);
    // More rows use each weight more often, but their own values should stay in the cache too.
    const double room = std::max(kNearBytes, 2 * costs.weights * kVectorBytes);
    const auto fitting = [&](Space space, Index most) {
      return Index(std::clamp<double>(room / (costs.row_bytes[space] + 1), 1, most));
    };
    block_rows = ceil_div(rows, ceil_div(rows, fitting(kBlock, kMostBlockRows)));
    chunk_rows =
        std::max(block_rows, std::min(block_rows * longest, fitting(kChunk, kMostChunkRows)));
    tile_rows = fitting(kTile, std::min(chunk_rows, kMostTileRows));
    workers = std::min<Index>(workers, tasks() * slices);
  }

  Index tasks() const { return (starts_.size() - 1) * directions_; }

  Task task(Index index) const {
    const Index job = index / groups, member = job / directions_,
                at = member * groups + index % groups;
    return {member, int(job % directions_), &sequences_[starts_[at]],
            starts_[at + 1] - starts_[at]};
  }

  // A slice's share of `count` columns, in whole cache lines.
  template <class T>
  Range share_of(Index count, int slice) const {
    constexpr Index kLine = kCacheLine / sizeof(T);
    const Index lines = ceil_div(count, kLine);
    const Index begin = std::min(count, lines * slice / slices * kLine);
    return {begin, std::min(count, lines * (slice + 1) / slices * kLine) - begin};
  }

 private:
  static constexpr Index kMostBlockRows = 64, kMostChunkRows = 128;
  static constexpr int kMostSlices = 16;

  // Costs, in vector multiply-adds, two of which take a cycle.
  static constexpr double kMeetCost = 700;  // slices meeting once
  static constexpr double kLineCost = 16;   // a cache line passing between them
  static constexpr double kPackCost = 16;   // packing a vector of weights, or summing its gradient
  static constexpr double kFetchCost = 10;  // reading a vector of weights where it lies
  static constexpr double kNearBytes = 400e3;           // weights that stay in a core's own cache
  static constexpr double kNearRows = 2, kFarRows = 5;  // fewer rows than this wait for the weights

  // Lengths play no part here, so that they cannot change a result's bits.
  static bool needs_packing(const Problem& p, const Program& program) {
    if (p.batch * p.time > kMostUnpackedRows) return true;
    std::vector<Index> rows(program.matrices.size());
    for (const Instruction& ins : program.instructions) {
      if (ins.kind != Kind::kProduct) continue;
      const Matrix& m = program.matrices[ins.index];
      rows[ins.index] += ins.shape[1] * p.batch * p.time;
      const bool slow_to_read = m.column_stride != 1 || (is_half(m.type) && p.time > 1);
      if (slow_to_read || rows[ins.index] > kMostUnpackedRows) return true;
    }
    return false;
  }

  void divide(const Problem& p, const Costs& c, const Threads& threads, Index steps,
              Index longest) {
    const double fetching = (packs ? kPackCost : kFetchCost) * c.weights;
    const double total =
        ((c.recurrent + c.hoisted + c.other) * steps + fetching * p.members) * directions_;
    workers = threads.slices ? threads.available
                             : std::clamp<double>(total / kWakeCost, 1, threads.available);
    const int each = std::max<Index>(1, workers / (p.members * directions_));
    if (threads.slices) {
      slices = std::min(threads.slices, each);
      groups = std::min<Index>(batch_, each / slices);
      return;
    }

    double least = 0;
    for (int cut = 1; cut <= std::min<Index>({each, kMostSlices, c.lines}); ++cut) {
      const Index count = std::min<Index>(batch_, each / cut), rows = ceil_div(batch_, count);
      const double part = double(ceil_div(c.lines, cut)) / c.lines;
      const double floor = c.recurrent * part * kVectorBytes < kNearBytes ? kNearRows : kFarRows;
      const double exchange =
          cut == 1 ? 0 : (kMeetCost + 50 * cut) * c.meetings + kLineCost * rows * c.exchanged;
      const double step = (std::max<double>(rows, floor) * c.recurrent + rows * c.hoisted) * part +
                          ceil_div(rows, cut) * c.other;
      const double cost = (step + exchange) * longest + fetching * part * (1 + 0.25 * (count - 1));
      if (cut == 1 || cost < least) least = cost, slices = cut, groups = count;
    }
  }

  Index batch_, directions_;
  std::vector<Sequence> sequences_;
  std::vector<Index> starts_;
};

}  // namespace jaxrnn
