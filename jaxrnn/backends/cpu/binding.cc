// The custom calls: each describes XLA's buffers to a kernel, and runs it on XLA's pool.

#include <algorithm>
#include <stdexcept>
#include <string>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn {
namespace {

namespace ffi = xla::ffi;

// `workers` and `slices` are 0 but in tests, which set the division of the work with them.
Threads threads_of(ffi::ThreadPool& pool, Index workers = 0, Index slices = 0) {
  return {int(std::clamp<Index>(workers ? workers : pool.num_threads(), 1, 1024)),
          int(std::clamp<Index>(slices, 0, 1024)),
          [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

Buffer describe(const ffi::AnyBuffer& buffer) {
  return {static_cast<char*>(buffer.untyped_data()), Index(buffer.size_bytes())};
}

// `sizes` are the fields of Sizes, and then the workers and the slices.
ffi::Error loops(ffi::ThreadPool pool, ffi::RemainingArgs given, ffi::RemainingRets returned,
                 ffi::Span<const std::int32_t> program, ffi::Span<const std::int64_t> sizes) {
  if (sizes.size() != 6) return ffi::Error::InvalidArgument("jaxrnn kernel: sizes needs 6 entries");
  try {
    std::vector<Buffer> arguments, results;
    arguments.reserve(given.size()), results.reserve(returned.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
      arguments.push_back(describe(given.get<ffi::AnyBuffer>(i).value()));
    }
    for (std::size_t i = 0; i < returned.size(); ++i) {
      results.push_back(describe(*returned.get<ffi::AnyBuffer>(i).value()));
    }
    run_loops(program.begin(), program.size(), {sizes[0], sizes[1], sizes[2], sizes[3]}, arguments,
              results, threads_of(pool, sizes[4], sizes[5]));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxrnn kernel: ") + error.what());
  } catch (const std::exception&) {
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
  run_row_convolution({steps, taps, features, x.typed_data(), kernel.typed_data(),
                       remaining.typed_data(), y->typed_data()},
                      threads_of(pool));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxrnn

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrnn_loops, jaxrnn::loops,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<xla::ffi::Span<const std::int32_t>>("program")
                                  .Attr<xla::ffi::Span<const std::int64_t>>("sizes"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrnn_row_conv, jaxrnn::row_conv,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::S32>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>());
#pragma GCC visibility pop
