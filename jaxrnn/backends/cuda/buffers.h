// Finds a custom call's buffers by name, and checks each one's type and shape.
//
// Python passes only the buffers that exist, and lists their names in the same order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxrnn {

namespace ffi = xla::ffi;

using Dimensions = std::vector<std::int64_t>;

// Every method throws std::invalid_argument where the call is malformed.
class Buffers {
 public:
  // `names` has one word for each argument and then for each result.
  Buffers(std::string_view names, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    for (std::size_t i = 0; i < arguments.size() + results.size(); ++i) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(std::min(names.size(), name.size() + 1));
      const bool written = i >= arguments.size();
      entries_.push_back({name, written,
                          written ? *results.get<ffi::AnyBuffer>(i - arguments.size()).value()
                                  : arguments.get<ffi::AnyBuffer>(i).value()});
    }
  }

  enum Use { kRead, kReadIfGiven, kWriteIfGiven };

  const ffi::AnyBuffer& peek(std::string_view name, std::size_t rank) {
    const Entry* entry = lookup(name);
    if (!entry || entry->buffer.dimensions().size() != rank)
      fail(name, "is missing or has the wrong rank");
    return entry->buffer;
  }

  template <class T>
  T* take(std::string_view name, Use use, ffi::DataType type, const Dimensions& shape) {
    Entry* entry = lookup(name);
    if (!entry && use != kRead) return nullptr;
    if (!entry) fail(name, "is missing");
    if (entry->written != (use == kWriteIfGiven)) fail(name, "is on the wrong side of the call");
    if (entry->buffer.element_type() != type) fail(name, "has the wrong type");
    const auto got = entry->buffer.dimensions();
    if (!std::equal(got.begin(), got.end(), shape.begin(), shape.end())) {
      fail(name, "must have shape " + show(shape) + ", got " + show(got));
    }
    entry->taken = true;
    return static_cast<T*>(entry->buffer.untyped_data());
  }

  // A result that nothing took would be returned unwritten.
  void check_all_taken() const {
    for (const Entry& entry : entries_) {
      if (!entry.taken) fail(entry.name, "is not a buffer of this call");
    }
  }

  [[noreturn]] static void fail(std::string_view name, const std::string& problem) {
    throw std::invalid_argument("jaxrnn kernel: " + std::string(name) + " " + problem);
  }

 private:
  struct Entry {
    std::string_view name;
    bool written;
    ffi::AnyBuffer buffer;
    bool taken = false;
  };

  Entry* lookup(std::string_view name) {
    for (Entry& entry : entries_) {
      if (entry.name == name) return &entry;
    }
    return nullptr;
  }

  template <class Shape>
  static std::string show(const Shape& shape) {
    std::string text;
    for (std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "(" + text + ")";
  }

  std::vector<Entry> entries_;
};

}  // namespace jaxrnn
