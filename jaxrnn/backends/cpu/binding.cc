// The custom calls: each checks XLA's buffers, describes them to a kernel, and runs it on XLA's
// pool.

#include <string>

#include "../buffers.h"
#include "backward.h"
#include "forward.h"
#include "row_conv.h"

namespace jaxrnn {
namespace {

struct Options {
  std::string_view cell;
  ffi::Span<const std::int32_t> reverse;  // one flag per direction
  bool backward, time_major;
};

template <class T>
constexpr ffi::DataType kType = std::is_same_v<T, float> ? ffi::F32 : ffi::F64;

template <class T>
class Reader {
 public:
  Reader(Buffers& buffers, const Options& options) : buffers_(buffers), options_(options) {}

  Problem<T> read() {
    p_.cell = find_cell<T>(options_.cell);
    if (!p_.cell) Buffers::fail(options_.cell, "is not a cell");
    const ffi::AnyBuffer& xs = buffers_.peek("xs", 4);
    const auto shape = xs.dimensions(),
               kernel = buffers_.peek("0.recurrent_kernel", 3).dimensions();
    p_.time_major = options_.time_major;
    p_.members = shape[0], p_.inputs = shape[3];
    p_.batch = shape[p_.time_major ? 2 : 1], p_.time = shape[p_.time_major ? 1 : 2];
    p_.units = kernel[2] / p_.cell->blocks;
    p_.outputs = projects() ? kernel[1] : p_.units;
    if (xs.element_count() == 0 || p_.units == 0 || p_.outputs == 0)
      Buffers::fail("xs or a weight", "is empty");

    stored_ = xs.element_type();
    if (stored_ != kType<T> && stored_ != ffi::BF16 && stored_ != ffi::F16)
      Buffers::fail("xs", "is not floating");
    steps_ = {shape[0], shape[1], shape[2]};
    p_.xs = stored("xs", Buffers::kRead, p_.inputs);
    p_.lengths = buffers_.take<std::int32_t>("lengths", Buffers::kReadIfGiven, ffi::S32,
                                             {p_.members, p_.batch});
    p_.mask = buffers_.take<bool>("mask", Buffers::kReadIfGiven, ffi::PRED, steps_);
    for (std::int32_t reverse : options_.reverse) {
      p_.directions.push_back(direction(std::to_string(p_.directions.size()) + ".", reverse));
    }
    buffers_.check_all_taken();
    return std::move(p_);
  }

 private:
  using Use = Buffers::Use;

  bool projects() const { return p_.cell->stage[p_.cell->stages - 1].projects; }

  static Dimensions with(Dimensions shape, Index width) {
    shape.push_back(width);
    return shape;
  }

  Stored<T> stored(const std::string& name, Use use, Index width) {
    const Storage storage = stored_ == ffi::BF16  ? Storage::kBFloat16
                            : stored_ == ffi::F16 ? Storage::kFloat16
                                                  : Storage::kFull;
    return {buffers_.take<void>(name, use, stored_, with(steps_, width)), storage};
  }

  State<T> state(const std::string& name, Use use, const Dimensions& leading) {
    return {p_.cell->has_c ? buffers_.take<T>(name + ".c", use, kType<T>, with(leading, p_.units))
                           : nullptr,
            buffers_.take<T>(name + ".h", use, kType<T>, with(leading, p_.outputs))};
  }

  Weights<T> weights(const std::string& prefix, Use needed, Use optional) {
    const auto take = [&](const char* name, Use use, const Dimensions& shape) {
      return buffers_.take<T>(prefix + name, use, kType<T>, shape);
    };
    const Index members = p_.members;
    Weights<T> w;
    w.input_kernel = take("input_kernel", needed, {members, p_.inputs, p_.gates()});
    w.recurrent_kernel = take("recurrent_kernel", needed, {members, p_.outputs, p_.gates()});
    w.bias = take("bias", optional, {members, p_.gates()});
    if (p_.cell->vectors == 1) w.vectors = take("candidate_bias", optional, {members, p_.units});
    if (p_.cell->vectors == 3) w.vectors = take("peephole", needed, {members, 3, p_.units});
    if (projects())
      w.projection_kernel = take("projection_kernel", needed, {members, p_.units, p_.outputs});
    return w;
  }

  Direction<T> direction(const std::string& prefix, bool reverse) {
    constexpr Use kRead = Buffers::kRead, kOptional = Buffers::kReadIfGiven,
                  kWrite = Buffers::kWriteIfGiven;
    const bool backward = options_.backward;
    const std::string flow = backward ? prefix + "d_" : prefix;
    const Dimensions rows{p_.members, p_.batch};
    Direction<T> d;
    d.reverse = reverse;
    d.weights = weights(prefix, kRead, kOptional);
    d.resets = buffers_.take<bool>(prefix + "resets", kOptional, ffi::PRED, steps_);
    d.saved = buffers_.take<T>(prefix + "saved", backward ? kRead : kWrite,
                               sizeof(T) == 4 ? ffi::U32 : ffi::U64,
                               {p_.members, p_.batch, p_.time, p_.saved_width()});
    d.initial = state(flow + "initial", backward ? kWrite : kRead, rows);
    if (d.resets) d.reset = state(flow + "reset", backward ? kWrite : kRead, rows);
    d.final = state(flow + "final", backward ? kOptional : kWrite, rows);
    d.every = state(flow + "every", backward ? kOptional : kWrite, steps_);
    d.ys = stored(flow + "ys", backward ? kOptional : kWrite, p_.outputs);
    if (backward) {
      d.d_weights = weights(flow, kWrite, kWrite);
      d.d_xs = stored(flow + "xs", kWrite, p_.inputs);
    }
    return d;
  }

  Buffers& buffers_;
  const Options& options_;
  Problem<T> p_;
  ffi::DataType stored_;
  Dimensions steps_;
};

template <class T>
void run(Buffers& buffers, const Options& options, Threads threads, const Schedule& schedule) {
  const Problem<T> p = Reader<T>(buffers, options).read();
  if (options.backward) {
    run_tasks<Backward<T>>(p, threads, schedule);
  } else {
    run_tasks<Forward<T>>(p, threads, schedule);
  }
}

Schedule schedule_on(ffi::ThreadPool& pool) {
  return [&](std::function<void()> work) { pool.Schedule(std::move(work)); };
}

// `workers` and `slices` are 0 but in tests, which set the division of the work with them.
ffi::Error call(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                std::string_view names, std::string_view cell,
                ffi::Span<const std::int32_t> reverse, bool backward, bool time_major,
                std::int64_t workers, std::int64_t slices) {
  try {
    Buffers buffers(names, arguments, results);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer result = *results.get<ffi::AnyBuffer>(i).value();
      prefer_huge_pages(result.untyped_data(), result.size_bytes());
    }
    const Options options{cell, reverse, backward, time_major};
    const Threads threads{int(std::clamp<Index>(workers ? workers : pool.num_threads(), 1, 1024)),
                          int(std::clamp<Index>(slices, 0, 1024))};
    const bool wide = buffers.peek("xs", 4).element_type() == ffi::F64;
    (wide ? run<double> : run<float>)(buffers, options, threads, schedule_on(pool));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jaxrnn kernel: out of memory for scratch"};
  }
}

ffi::Error row_conv(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> x, ffi::BufferR2<ffi::F32> kernel,
                    ffi::Buffer<ffi::S32> remaining, ffi::ResultBuffer<ffi::F32> y) {
  const Index steps = remaining.element_count(), taps = kernel.dimensions()[0],
              features = kernel.dimensions()[1];
  if (Index(x.element_count()) != steps * features || y->element_count() != x.element_count()) {
    return ffi::Error::InvalidArgument(
        "jaxrnn kernel: x and y must have a row of kernel's width for each entry of remaining");
  }
  prefer_huge_pages(y->typed_data(), y->size_bytes());
  RowConv{
      steps,          taps, features, x.typed_data(), kernel.typed_data(), remaining.typed_data(),
      y->typed_data()}
      .run(std::max<int>(pool.num_threads(), 1), schedule_on(pool));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxrnn

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrnn_layer, jaxrnn::call,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("names")
                                  .Attr<std::string_view>("cell")
                                  .Attr<xla::ffi::Span<const std::int32_t>>("reverse")
                                  .Attr<bool>("backward")
                                  .Attr<bool>("time_major")
                                  .Attr<std::int64_t>("workers")
                                  .Attr<std::int64_t>("slices"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrnn_row_conv, jaxrnn::row_conv,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::S32>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>());
#pragma GCC visibility pop
