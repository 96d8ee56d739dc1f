// Copies values between a call's buffers and the registers, converting their type.
#pragma once

#include "halves.h"
#include "program.h"
#include "sweeps.h"

namespace jaxrnn {

constexpr Storage storage_of(Type type) {
  return type == kBFloat16  ? Storage::kBFloat16
         : type == kFloat16 ? Storage::kFloat16
                            : Storage::kFull;
}

template <class From, class To, class Convert>
void convert_each(const void* from, Index count, void* to, Convert convert) {
  for (Index at = 0; at < count; ++at) {
    From value;
    std::memcpy(&value, static_cast<const From*>(from) + at, sizeof value);
    const To converted = convert(value);
    std::memcpy(static_cast<To*>(to) + at, &converted, sizeof converted);
  }
}

template <class T>
void load_converted(Type type, char* from, Index count, T* to) {
  const auto same = [](auto value) { return value; };
  switch (type) {
    case kFloat32:
      return convert_each<float, T>(from, count, to, same);
    case kInt32:
      return convert_each<std::int32_t, Int<T>>(from, count, to, same);
    case kBool:
      return convert_each<std::uint8_t, Int<T>>(from, count, to, [](int v) { return -(v != 0); });
    default:
      return Stored<T>{from, storage_of(type)}.read(0, count, to);
  }
}

template <class T>
void store_converted(Type type, const T* from, Index count, char* to) {
  const auto same = [](auto value) { return value; };
  switch (type) {
    case kFloat32:
      return convert_each<T, float>(from, count, to, same);
    case kInt32:
      return convert_each<Int<T>, std::int32_t>(from, count, to, same);
    case kBool:
      return convert_each<Int<T>, std::uint8_t>(from, count, to, [](Int<T> v) { return v != 0; });
    default:
      return Stored<T>{to, storage_of(type)}.write(0, count, from);
  }
}

// Copies a line, and asks for the line `ahead` bytes on from `far`, which is its end in the buffer.
// The rows of a step lie far apart, which defeats the hardware's prefetcher.
template <class T>
JAXRNN_INLINE void copy_line(const T* from, Index count, T* to, const char* far, Index ahead) {
  constexpr Index kLine = kCacheLine / sizeof(T);
  const auto next = reinterpret_cast<std::uintptr_t>(far) + ahead;
  Index at = 0;
  for (; at + kLine <= count; at += kLine) {
    prefetch(reinterpret_cast<const void*>(next + at * sizeof(T)), 1);
#pragma GCC unroll 4
    for (Index i = 0; i < kLine; i += kLanes<T>) store(to + at + i, load(from + at + i));
  }
  if (at == count) return;
  prefetch(reinterpret_cast<const void*>(next + (count - 1) * sizeof(T)), 1);
  if (count < kLanes<T>) return copy(from, count, to);
  for (; at + kLanes<T> < count; at += kLanes<T>) store(to + at, load(from + at));
  store(to + count - kLanes<T>, load(from + count - kLanes<T>));
}

// A load or a store for `rows` rows, whose entries in the buffer are `entries`.
template <class T, bool kLoads>
JAXRNN_INLINE void transfer(Type type, char* buffer, Index entry_bytes, const Index* entries,
                            Index ahead, char* line, Index stride, Index rows, Index count) {
  const bool same_size = kTypeBytes[type] == sizeof(T);
  for (Index r = 0; r < rows; ++r, line += stride) {
    char* far = buffer + entries[r] * entry_bytes;
    T *outside = reinterpret_cast<T*>(far), *inside = reinterpret_cast<T*>(line);
    if (same_size) {
      copy_line<T>(kLoads ? outside : inside, count, kLoads ? inside : outside, far, ahead);
    } else if (kLoads) {
      load_converted(type, far, count, inside);
    } else {
      store_converted(type, inside, count, far);
    }
  }
}

}  // namespace jaxrnn
