// The calls that record_calls.py wrote to the file RECORDINGS. They are linked in, since under
// Bochs the program is the only file.
#pragma once

#include <cstring>
#include <string>

#include "../../jaxrnn/backends/cpu/call.h"

asm(".pushsection .rodata\nrecordings_begin:\n.incbin \"" RECORDINGS
    "\"\nrecordings_end:\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const char recordings_begin[], recordings_end[];

namespace jaxrnn {

// Every buffer is its own allocation of the exact size, so sanitizers see each stray access.
using Bytes = std::vector<char>;

struct Call {
  std::string name;
  std::vector<std::int32_t> words;
  Sizes sizes;
  std::vector<Bytes> arguments, results;

  void run(const Threads& threads) {
    const auto describe = [](std::vector<Bytes>& side) {
      std::vector<Buffer> buffers;
      for (Bytes& bytes : side) buffers.push_back({bytes.data(), Index(bytes.size())});
      return buffers;
    };
    run_loops(words.data(), words.size(), sizes, describe(arguments), describe(results), threads);
  }
};

template <class T>
std::vector<T> read_blob(const char*& next) {
  Index bytes;
  std::memcpy(&bytes, next, sizeof bytes);
  std::vector<T> values(bytes / sizeof(T));
  if (bytes) std::memcpy(values.data(), next + sizeof bytes, bytes);
  next += sizeof bytes + bytes;
  return values;
}

inline std::vector<Call> recorded_calls() {
  std::vector<Call> calls;
  for (const char* next = recordings_begin; next < recordings_end;) {
    Call& call = calls.emplace_back();
    const Bytes name = read_blob<char>(next);
    call.name.assign(name.begin(), name.end());
    call.words = read_blob<std::int32_t>(next);
    const std::vector<Index> n = read_blob<Index>(next);
    call.sizes = {n[0], n[1], n[2], n[3]};
    for (Index i = 0; i < n[4]; ++i) call.arguments.push_back(read_blob<char>(next));
    for (Index i = 0; i < n[5]; ++i) call.results.push_back(read_blob<char>(next));
  }
  return calls;
}

}  // namespace jaxrnn
