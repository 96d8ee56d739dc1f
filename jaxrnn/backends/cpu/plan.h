// Divides a call among threads. The division follows from the arguments and the pool's size alone,
// and it fixes the order of every sum, so results do not depend on timing.
//
// A *task* is a group of rows of one member and direction; tasks share nothing. A task may be cut
// further into *slices* of units, whose threads meet at every step.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "problem.h"
#include "product.h"
#include "team.h"

namespace jaxrnn {

struct Threads {
  int available = 1;
  int slices = 0;  // if set, all threads are used whether or not they pay, with this many slices
};

struct Sequence {
  Index row, steps;  // `steps` counts the real ones
};

struct Task {
  Index member;
  int direction;
  const Sequence* sequences;  // longest first, so those still running at any step come first
  Index count;
};

class Plan {
 public:
  int workers, slices = 1;
  Index groups = 1;  // tasks per member and direction, which are consecutive
  Index block_rows;  // rows that go through time together
  Index chunk_rows;  // steps of rows whose input products, or weight gradients, are done together

  template <class T>
  Plan(const Problem<T>& p, Threads threads) : batch_(p.batch), directions_(p.directions.size()) {
    Index steps = 0, longest = 0;
    std::vector<Sequence> sorted(p.members * p.batch);
    for (Index row = 0; row < p.members * p.batch; ++row) {
      Index count = p.length(row);
      for (Index t = 0; p.mask && t < p.length(row); ++t) count -= !p.is_real(row, t);
      sorted[row] = {row, count};
      steps += count, longest = std::max(longest, count);
    }
    divide(p, threads, steps, longest);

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
    block_rows = ceil_div(rows, ceil_div(rows, kMostBlockRows));
    chunk_rows = std::clamp(block_rows * longest, block_rows, kMostChunkRows);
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
  static constexpr double kMeetCost = 1500;  // slices meeting once
  static constexpr double kPackCost = 16;    // packing a vector of weights, or summing its gradient
  static constexpr double kNearBytes = 400e3;           // weights that stay in a core's own cache
  static constexpr double kNearRows = 2, kFarRows = 5;  // fewer rows than this wait for the weights

  template <class T>
  void divide(const Problem<T>& p, Threads threads, Index steps, Index longest) {
    double recurrent = 0;
    for (int s = 0; s < p.cell->stages; ++s) recurrent += p.operand_width(s) * p.stage_width(s);
    recurrent /= kLanes<T>;
    // The activations cost about as much as 16 more inputs.
    const double hoisted = double(p.inputs + 16) * p.gates() / kLanes<T>;
    const double total = (recurrent + hoisted) * steps * directions_;
    workers = threads.slices ? threads.available
                             : std::clamp<double>(total / kWakeCost, 1, threads.available);
    const int each = std::max<Index>(1, workers / (p.members * directions_));
    if (threads.slices) {
      slices = std::min(threads.slices, each);
      groups = std::min<Index>(batch_, each / slices);
      return;
    }

    double least = 0;
    const Index lines = ceil_div(p.units * sizeof(T), kCacheLine);
    for (int cut = 1; cut <= std::min<Index>({each, kMostSlices, lines}); ++cut) {
      const Index count = std::min<Index>(batch_, each / cut);
      const double rows = ceil_div(batch_, count), part = double(ceil_div(lines, cut)) / lines;
      const double floor = recurrent * part * kVectorBytes < kNearBytes ? kNearRows : kFarRows;
      const double exchange = cut == 1 ? 0 : kMeetCost + 100 * cut + 64 * rows * lines;
      const double step = (std::max(rows, floor) * recurrent + rows * hoisted) * part;
      const double cost = (step + exchange * p.cell->stages) * longest +
                          kPackCost * (recurrent + hoisted) * part * (1 + 0.25 * (count - 1));
      if (cut == 1 || cost < least) least = cost, slices = cut, groups = count;
    }
  }

  Index batch_, directions_;
  std::vector<Sequence> sequences_;
  std::vector<Index> starts_;
};

}  // namespace jaxrnn
