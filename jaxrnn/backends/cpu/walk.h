// Walks a block of rows over their real steps. Step k is each row's k-th real step in the order
// run, so lengths, masks and reversal cost nothing beyond this file, and padding is never touched.
#pragma once

#include "plan.h"
#include "team.h"

namespace jaxrnn {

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

  // How many steps from k on, counting by `way` (1 or -1), fit in a chunk of `most` rows.
  Index chunk_steps(Index k, int way, Index most) const {
    Index taken = 0;
    for (; k >= 0 && k < steps() && (most -= active(k)) >= 0; k += way) ++taken;
    return taken;
  }
};

// Finds each row's successive real steps, as indices into the [steps] arrays.
class Cursors {
 public:
  Cursors() = default;
  Cursors(Carver& carver, Index rows) : next_(carver.take<Index>(rows)) {}

  template <class T>
  void start(const Problem<T>& p, Block block, bool from_end) {
    mask_ = p.mask;
    stride_ = from_end ? -p.step_stride() : p.step_stride();
    for (Index r = 0; r < block.count; ++r) {
      const Index row = block.sequences[r].row;
      next_[r] = p.first_step(row) + (from_end ? p.length(row) - 1 : 0) * p.step_stride();
    }
  }

  // Must be called at most `steps` times for a row.
  Index advance(Index r) {
    Index at = next_[r];
    while (mask_ && !mask_[at]) at += stride_;
    next_[r] = at + stride_;
    return at;
  }

  // Where advance() will start to look, if the row has a step left.
  Index peek(Index r) const { return next_[r]; }

 private:
  Index* next_ = nullptr;
  const bool* mask_ = nullptr;
  Index stride_ = 0;
};

// Zeroes the skipped steps of a slice's share of the rows, in an array `width` wide.
template <class T>
void zero_skipped(const Problem<T>& p, Block block, int slice, int slices, Stored<T> array,
                  Index width) {
  for (Index r = slice; array && r < block.count; r += slices) {
    const auto [row, steps] = block.sequences[r];
    for (Index t = p.mask ? 0 : steps; t < p.time; ++t) {
      if (!p.is_real(row, t)) array.zero((p.first_step(row) + t * p.step_stride()) * width, width);
    }
  }
}

// Runs every task of a call with `Loop`, which is Forward or Backward and owns one task's scratch.
template <class Loop, class T>
void run_tasks(const Problem<T>& p, Threads threads, const Schedule& schedule) {
  const Plan plan(p, threads);
  const Index tasks = plan.tasks();
  // Tasks that share threads or gradients keep their scratch; more tasks than that take turns.
  const bool resident = tasks <= plan.workers;

  std::vector<Loop> loops;
  const auto carve = [&](char* block) {
    Carver carver(block);
    loops.clear();
    for (Index i = 0; i < std::min<Index>(tasks, plan.workers); ++i)
      loops.emplace_back(p, plan, carver);
    return carver.used();
  };
  const Scratch scratch(carve(nullptr));
  carve(scratch.data());

  std::vector<Progress> progress(loops.size() * plan.slices);
  std::vector<std::atomic<Index>> finished(loops.size() * plan.slices);
  std::atomic<Index> claimed{0};

  const auto run = [&](Index index, Index slot, int own) {
    Teammate mate(&progress[slot * plan.slices], plan.slices, own);
    const Task task = plan.task(index);
    Loop& loop = loops[slot];
    mate.phase([&](int slice) { loop.begin(task, slice); });
    for (Index first = 0; first < task.count; first += plan.block_rows) {
      loop.run(task, {task.sequences + first, std::min(plan.block_rows, task.count - first)}, mate);
    }
    mate.phase([&](int slice) {
      // The last of a member's groups to finish sums them all, in their own order.
      const Index leader = plan.groups == 1 ? slot : slot - slot % plan.groups;
      if (plan.groups == 1 || ++finished[leader * plan.slices + slice] == plan.groups) {
        Loop::finish(task, slice, &loops[leader], plan.groups);
      }
    });
  };

  share(schedule, plan.workers, [&](int worker) {
    if (plan.slices == 1) {
      for (Index index; (index = claimed++) < tasks;) run(index, resident ? index : worker, 0);
      return;
    }
    for (Index turn = 0; turn < tasks; ++turn) {
      const Index index = (worker / plan.slices + turn) % tasks;
      run(index, index, worker % plan.slices);
    }
  });
}

}  // namespace jaxrnn
