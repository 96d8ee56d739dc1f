// Sigmoid and tanh for vectors of float and double.
//
// Over all of float32 both are within 1.5e-7 of the true value. They reach their limits exactly,
// at the infinities too, and pass NaN on. tanh goes through expm1, so it keeps its relative
// accuracy near zero.
#pragma once

#include <array>

#include "vector.h"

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
template <class T>
struct Split { Vec<T> scale, r, series; };

template <class T, int kFactor>
JAXRNN_INLINE Split<T> split_exp(Vec<T> x, T low, T high) {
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

  x = clamp<T>(x, low, high);
  Vec<T> rounded = x * T(kFactor / kLn2) + kRounder;
  Vec<T> r = x - (rounded - kRounder) * T(kLn2 / kFactor);
  Vec<T> series = splat(kScaled.back());
#pragma GCC unroll 16
  for (int i = kScaled.size() - 2; i >= 0; --i) series = series * r + kScaled[i];
  return {bit_cast<Vec<T>>(bit_cast<Vec<Bits>>(rounded) << E::kMantissa), r, series};
}

template <class T>
JAXRNN_INLINE Vec<T> sigmoid(Vec<T> x) {
  constexpr int kBias = Exponential<T>::kBias;
  // At the lower bound the scale is infinite, and so the result is zero.
  auto [scale, r, series] = split_exp<T, -1>(x, -(kBias + 1) * kLn2, (kBias - 1) * kLn2);
  return 1 / (scale * (series * r + 1) + 1);
}

template <class T>
JAXRNN_INLINE Vec<T> tanh(Vec<T> x) {
  constexpr T kLimit = Exponential<T>::kTanhIsOne;
  auto [scale, r, series] = split_exp<T, 2>(x, -kLimit, kLimit);
  Vec<T> expm1 = (scale * r) * series + (scale - 1);
  return expm1 / (expm1 + 2);
}

}  // namespace jaxrnn
