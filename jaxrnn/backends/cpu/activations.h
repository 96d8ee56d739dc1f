// Sigmoid and tanh for bundles of float and double.
//
// With fused multiply-adds, both are within 1.5e-7 of the true value over all of float32.
// They reach their limits exactly, at the infinities too, and pass NaN on. tanh goes through expm1,
// so it keeps its relative accuracy near zero.
#pragma once

#include <array>

#include "bundle.h"

namespace jaxrnn {

template <class T>
struct Exponential;

// kSeries[i] multiplies r^(i+1) in expm1(r), for |r| <= ln(2) / 2.
template <>
struct Exponential<float> {
  using Bits = std::uint32_t;
  static constexpr int kMantissa = 23, kBias = 127;
  static constexpr float kTanhIsOne = 10;
  // A minimax fit of the relative error, which is below 1.4e-8.
  static constexpr std::array<double, 6> kSeries{
      1, 0.4999999815, 0.1666654362, 0.04166719986, 0.008366520588, 0.001388252131};
};

template <>
struct Exponential<double> {
  using Bits = std::uint64_t;
  static constexpr int kMantissa = 52, kBias = 1023;
  static constexpr double kTanhIsOne = 20;
  static constexpr std::array<double, 13> kSeries = [] {  // Taylor's, to 1.2e-17
    std::array<double, 13> series{1};
    for (int i = 1; i < 13; ++i) series[i] = series[i - 1] / (i + 1);
    return series;
  }();
};

constexpr double kLn2 = 0.693147180559945309417;

// exp(kFactor x) = scale (1 + r series), where scale is a power of two.
template <class V>
struct Split {
  V scale, r, series;
};

template <int kFactor, class T, int kCount>
JAXRNN_INLINE auto split_exp(const Bundle<T, kCount>& given, double low, double high) {
  using V = Bundle<T, kCount>;
  using E = Exponential<T>;
  using Bits = typename E::Bits;
  static constexpr auto kScaled = [] {
    std::array<T, E::kSeries.size()> scaled{};
    double power = 1;
    for (std::size_t i = 0; i < scaled.size(); ++i) scaled[i] = E::kSeries[i] * (power *= kFactor);
    return scaled;
  }();
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr T kRounder = T(Bits{3} << (E::kMantissa - 1)) + E::kBias;

  V x = V::of([&](int i) JAXRNN_LAMBDA { return clamp<T>(given[i], low, high); });
  V rounded = x * T(kFactor / kLn2) + kRounder;
  V r = x - (rounded - kRounder) * T(kLn2 / kFactor);
  V scale = V::of([&](int i) JAXRNN_LAMBDA {
    return bit_cast<Vec<T>>(bit_cast<Vec<Bits>>(rounded[i]) << E::kMantissa);
  });
  V series = kScaled.back();
#pragma GCC unroll 16
  for (int i = kScaled.size() - 2; i >= 0; --i) series = series * r + kScaled[i];
  return Split<V>{scale, r, series};
}

template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> sigmoid(const Bundle<T, kCount>& x) {
  constexpr int kBias = Exponential<T>::kBias;
  // At the lower bound the scale is infinite, and so the result is zero.
  auto e = split_exp<-1>(x, -(kBias + 1) * kLn2, (kBias - 1) * kLn2);
  return 1 / (e.scale * (e.series * e.r + 1) + 1);
}

template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> tanh(const Bundle<T, kCount>& x) {
  constexpr T kLimit = Exponential<T>::kTanhIsOne;
  auto e = split_exp<2>(x, -kLimit, kLimit);
  auto expm1 = (e.scale * e.r) * e.series + (e.scale - 1);
  return expm1 / (expm1 + 2);
}

}  // namespace jaxrnn
