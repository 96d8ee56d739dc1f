// The loop over time, for any program. A backward pass is a program that runs the other way.
//
// The products that do not need the carry are done a chunk of steps at a time. So they have many
// rows whatever the batch, their results are still in cache when the steps read them, and no
// scratch grows with the length.

#include <memory>
#include <optional>

#include "interpreter.h"
#include "walk.h"

namespace jaxrnn {
namespace {

// The scratch of one task, and its walk through time.
template <class T>
class TimeLoop {
 public:
  TimeLoop(const Problem& p, int direction, const Plan& plan, Arena& arena)
      : interpreter(p, direction, plan, arena),
        direction(direction),
        p_(p),
        plan_(plan),
        program_(p.directions[direction].program),
        cursors_(arena, plan.block_rows),
        rows_(arena.take<Index>(plan.block_rows)),
        steps_(arena.take<Index>(plan.chunk_rows)) {}

  void run(Block block, Worker& worker) {
    worker.phase([&](int slice) {
      zero_skipped(p_, p_.directions[direction], block, slice, plan_.slices);
      if (slice > 0) return;
      cursors_.start(p_, block, program_.reverse);
      for (Index r = 0; r < block.count; ++r) rows_[r] = block.sequences[r].row;
    });
    run(kStart, {block.count, 0, rows_}, worker);
    for (Index k = 0; k < block.steps();) {
      const auto [end, rows] = block.chunk(k, plan_.chunk_rows);
      worker.phase([&, end = end](int slice) {
        for (Index step = k, at = 0; slice == 0 && step < end; ++step) {
          for (Index r = 0, active = block.active(step); r < active; ++r) {
            steps_[at++] = cursors_.advance(r);
          }
        }
      });
      run(kBefore, {rows, 0, steps_}, worker);
      for (Index offset = 0; k < end; ++k) {
        const Index active = block.active(k);
        run(kStep, {active, offset, steps_ + offset}, worker);
        offset += active;
      }
      run(kAfter, {rows, 0, steps_}, worker);
    }
    run(kEnd, {block.count, 0, rows_}, worker);
  }

  Interpreter<T> interpreter;
  const int direction;

 private:
  void run(Section section, RowsAt rows, Worker& worker) {
    for (const Phase& phase : program_.phases[section]) {
      worker.phase([&](int slice) JAXRNN_LAMBDA { interpreter.run(phase, slice, rows); });
    }
  }

  const Problem& p_;
  const Plan& plan_;
  const Program& program_;
  Cursors cursors_;
  Index *rows_, *steps_;  // the entries of a block's rows, and of a chunk's steps
};

template <class T>
void run_tasks(const Problem& p, const Threads& threads) {
  const Plan plan(p, threads);
  const Index tasks = plan.tasks();
  // Tasks that share threads or gradients keep their scratch; more tasks than that take turns.
  const bool resident = tasks <= plan.workers;

  std::size_t bytes = 0;
  for (std::size_t direction = 0; direction < p.directions.size(); ++direction) {
    Arena measure;
    TimeLoop<T>(p, direction, plan, measure);
    bytes = std::max(bytes, measure.used());
  }
  std::vector<std::optional<TimeLoop<T>>> loops(std::min<Index>(tasks, plan.workers));
  const Scratch scratch(bytes * loops.size());
  const auto prepare = [&](Index slot, int direction) {
    Arena arena(scratch.data() + slot * bytes);
    loops[slot].emplace(p, direction, plan, arena);
  };
  for (Index slot = 0; resident && slot < tasks; ++slot) prepare(slot, plan.task(slot).direction);

  std::vector<Progress> progress(loops.size() * plan.slices);
  std::vector<std::atomic<Index>> finished(loops.size() * plan.slices);
  std::atomic<Index> claimed{0};

  const auto run = [&](Index index, Index slot, int own) {
    Worker worker(&progress[slot * plan.slices], plan.slices, own);
    const Task task = plan.task(index);
    if (!loops[slot] || loops[slot]->direction != task.direction) prepare(slot, task.direction);
    TimeLoop<T>& loop = *loops[slot];
    worker.phase([&](int slice) { loop.interpreter.begin(task.member, slice); });
    for (Index first = 0; first < task.count; first += plan.block_rows) {
      loop.run({task.sequences + first, std::min(plan.block_rows, task.count - first)}, worker);
    }
    worker.phase([&](int slice) {
      // The last of a member's groups to finish sums them all.
      const Index leader = plan.groups == 1 ? slot : slot - slot % plan.groups;
      if (plan.groups == 1 || ++finished[leader * plan.slices + slice] == plan.groups) {
        loop.interpreter.finish(task.member, slice, plan.groups, [&](Index group) -> const auto& {
          return loops[leader + group]->interpreter;
        });
      }
    });
  };

  share(threads.schedule, plan.workers, [&](int worker) {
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

Index product_of(Index a, Index b) {
  Index product;
  require(!__builtin_mul_overflow(a, b, &product), "a size is too large");
  return product;
}

Problem check_buffers(const std::vector<Program>& programs, Sizes sizes,
                      const std::vector<Buffer>& arguments, const std::vector<Buffer>& results) {
  require(sizes.members > 0 && sizes.batch > 0 && sizes.time > 0 && sizes.inner > 0,
          "a size is not positive");
  const Index rows = product_of(sizes.members, sizes.batch), steps = product_of(rows, sizes.time);
  require(rows % sizes.inner == 0, "the rows do not divide into the layout of the steps");
  require(arguments.size() >= 2, "the lengths and the mask are missing");
  const Buffer lengths = arguments[0], mask = arguments[1];
  require(lengths.bytes == 0 || lengths.bytes == product_of(rows, 4), "lengths has the wrong size");
  require(mask.bytes == 0 || mask.bytes == steps, "mask has the wrong size");

  Problem p{sizes};
  if (lengths.bytes) p.lengths = reinterpret_cast<const std::int32_t*>(lengths.data);
  if (mask.bytes) p.mask = reinterpret_cast<const std::uint8_t*>(mask.data);
  std::size_t taken[] = {2, 0};
  for (const Program& program : programs) {
    require(program.wide == programs[0].wide, "the directions differ in their type of value");
    std::vector<Buffer> buffers;
    buffers.reserve(program.buffers.size());
    for (const BufferType& type : program.buffers) {
      const std::vector<Buffer>& side = type.written ? results : arguments;
      require(taken[type.written] < side.size(), "a buffer is missing");
      const Buffer buffer = buffers.emplace_back(side[taken[type.written]++]);
      const Index entries = type.extent == kMembers ? sizes.members
                            : type.extent == kRows  ? rows
                                                    : steps;
      const bool shared =
          type.extent == kMembers && !type.written && buffer.bytes == type.entry_bytes();
      require(shared || buffer.bytes == product_of(entries, type.entry_bytes()),
              "a buffer has the wrong size");
      if (type.written) prefer_huge_pages(buffer.data, buffer.bytes);
    }
    p.directions.push_back({program, std::move(buffers)});
  }
  require(taken[0] == arguments.size() && taken[1] == results.size(), "a buffer is left over");
  return p;
}

struct Decoded {
  Decoded(const std::int32_t* first, Index count)
      : words(first, first + count), programs(decode(words.data(), count)) {}

  const std::vector<std::int32_t> words;
  const std::vector<Program> programs;  // which point into `words`
};

// Decoding costs as much as a small step, so each thread keeps its last programs. They are
// recognised by their words, since an address may be used again for another program.
std::shared_ptr<const Decoded> decode_once(const std::int32_t* words, Index count) {
  constexpr Index kKept = 8, kMostWords = 1 << 14;
  thread_local std::shared_ptr<const Decoded> kept[kKept];
  thread_local Index made = 0;
  for (const auto& old : kept) {
    if (old && std::equal(words, words + count, old->words.begin(), old->words.end())) return old;
  }
  auto fresh = std::make_shared<const Decoded>(words, count);
  if (count <= kMostWords) kept[made++ % kKept] = fresh;
  return fresh;
}

}  // namespace

void run_loops(const std::int32_t* words, Index count, Sizes sizes,
               const std::vector<Buffer>& arguments, const std::vector<Buffer>& results,
               const Threads& threads) {
  const auto decoded = decode_once(words, count);
  const Problem p = check_buffers(decoded->programs, sizes, arguments, results);
  (p.directions[0].program.wide ? run_tasks<double> : run_tasks<float>)(p, threads);
}

}  // namespace jaxrnn
