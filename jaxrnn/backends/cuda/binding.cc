// The custom call: checks XLA's buffers, describes them as a Problem, and launches it on XLA's stream.

#include <climits>
#include <cstdio>
#include <string>

#include "buffers.h"
#include "problem.h"

namespace jaxrnn::gpu {
namespace {

CellShape shape_of(std::string_view cell) {
  CellShape shape{};
  if (!with_cell(cell, [&](auto kind) { shape = kind.kShape; })) Buffers::fail(cell, "is not a cell");
  return shape;
}

Direction read_direction(Buffers& buffers, const Problem& p, const CellShape& shape, const std::string& prefix) {
  constexpr auto kRead = Buffers::kRead, kOptional = Buffers::kReadIfGiven, kWrite = Buffers::kWriteIfGiven;
  const Index units = p.units;
  const auto per_row = [&](Index blocks) { return Dimensions{p.members, p.batch, blocks * units}; };
  const auto per_step = [&](Index blocks) { return Dimensions{p.members, p.batch, p.time, blocks * units}; };
  const auto take = [&](const std::string& name, Buffers::Use use, const Dimensions& dimensions) {
    return buffers.take<float>(prefix + name, use, ffi::F32, dimensions);
  };
  const std::string flow = p.backward ? "d_" : "";
  const auto state = [&](const char* name, Buffers::Use use, const Dimensions& dimensions) {
    return State{shape.has_c ? take(flow + name + ".c", use, dimensions) : nullptr,
                 take(flow + name + ".h", use, dimensions)};
  };
  const auto source = p.backward ? kWrite : kRead, result = p.backward ? kOptional : kWrite;

  Direction d{};
  d.weights = take("recurrent_kernel", kRead, {p.members, units, shape.blocks * units});
  d.vectors = take("vectors", kOptional, {p.members, shape.vectors * units});
  d.resets = buffers.take<bool>(prefix + "resets", kOptional, ffi::PRED, {p.members, p.batch, p.time});
  d.initial = state("initial", source, per_row(1));
  if (d.resets) d.reset = state("reset", source, per_row(1));
  d.gates = take(flow + "gates", source, per_step(shape.blocks));
  d.final = state("final", result, per_row(1));
  d.every = state("every", result, per_step(1));
  d.ys = buffers.take<void>(prefix + flow + "ys", result, p.bfloat16 ? ffi::BF16 : ffi::F32, per_step(1));
  d.entered = take("entered", p.backward ? kRead : kWrite, per_step(1));
  d.saved = take("saved", p.backward ? kRead : kWrite, per_step(shape.saved));
  if (p.backward) {
    if (shape.stage[0].own_cotangent) d.d_products = take("d_products", kWrite, per_step(shape.blocks));
    if (shape.stages == 2) d.emitted = take("emitted", kWrite, per_step(1));
    d.d_vectors = take("d_vectors", kWrite, per_row(shape.vectors));
  }
  return d;
}

ffi::Error call(CUstream_st* stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                std::string_view names, std::string_view cell, ffi::Span<const std::int32_t> reverse,
                bool backward, bool bfloat16) {
  try {
    Buffers buffers(names, arguments, results);
    const CellShape shape = shape_of(cell);
    const char* const sized = backward ? "0.entered" : "0.gates";
    const auto sizes = buffers.peek(sized, 4).dimensions();
    const Index units = sizes[3] / (backward ? 1 : shape.blocks);
    if (std::min({sizes[0], sizes[1], sizes[2], units}) < 1 || std::max(sizes[2], units) >= INT_MAX) {
      Buffers::fail(sized, "is empty, or too long");
    }
    if (reverse.size() < 1 || reverse.size() > 2) Buffers::fail("reverse", "must have one or two flags");

    Problem p{sizes[0], sizes[1], int(sizes[2]), int(units), int(reverse.size()), backward, bfloat16, {}, {}, {}};
    p.lengths = buffers.take<std::int32_t>("lengths", Buffers::kReadIfGiven, ffi::S32, {p.members, p.batch});
    p.mask = buffers.take<bool>("mask", Buffers::kReadIfGiven, ffi::PRED, {p.members, p.batch, p.time});
    for (int i = 0; i < p.directions; ++i) {
      p.direction[i] = read_direction(buffers, p, shape, std::to_string(i) + ".");
      p.direction[i].reverse = reverse[i];
    }
    buffers.check_all_taken();
    launch(cell, p, stream);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxrnn CUDA kernel: ") + error.what());
  }
}

}  // namespace
}  // namespace jaxrnn::gpu

#pragma GCC visibility push(default)
// The widest cell that a device holds; or -1, with the reason in `reason`.
extern "C" int jaxrnn_most_units(int device, const char* cell, bool bfloat16, char* reason, int size) {
  try {
    return jaxrnn::gpu::most_units(device, jaxrnn::gpu::shape_of(cell), bfloat16);
  } catch (const std::exception& error) {
    std::snprintf(reason, size, "%s", error.what());
    return -1;
  }
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrnn_layer, jaxrnn::gpu::call,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<CUstream_st*>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("names")
                                  .Attr<std::string_view>("cell")
                                  .Attr<xla::ffi::Span<const std::int32_t>>("reverse")
                                  .Attr<bool>("backward")
                                  .Attr<bool>("bfloat16"));
#pragma GCC visibility pop
