// The elementary functions for bundles of float and double.
//
// Errors are in units in the last place (ulp), and hold with and without fused multiply-adds. Every
// function passes NaN on, and no lane's result depends on another lane. A subnormal argument may be
// read as zero and a subnormal result may be flushed to zero, as in XLA.
#pragma once

#include <cmath>
#include <limits>

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "activations.h"

namespace jaxrnn {

// Calls a scalar function on every lane, from one loop so that the code stays small.
template <class T, int kCount, class F>
JAXRNN_INLINE Bundle<T, kCount> lanewise(const Bundle<T, kCount>& a, const Bundle<T, kCount>& b,
                                         F f) {
  using Lanes = std::array<T, kCount * kLanes<T>>;
  Lanes first, second;
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) {
    store(&first[i * kLanes<T>], a[i]);
    store(&second[i * kLanes<T>], b[i]);
  }
#pragma GCC unroll 1
  for (std::size_t i = 0; i < first.size(); ++i) first[i] = f(first[i], second[i]);
  return Bundle<T, kCount>::of([&](int i) JAXRNN_LAMBDA { return load(&first[i * kLanes<T>]); });
}

template <class T, int kCount, class F>
JAXRNN_INLINE Bundle<T, kCount> lanewise(const Bundle<T, kCount>& x, F f) {
  return lanewise(x, x, [&](T lane, T) JAXRNN_LAMBDA { return f(lane); });
}

namespace elementary {

template <class T>
using Bits = typename Exponential<T>::Bits;

template <class T>
constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);

// From here up, every T is an integer.
template <class T>
constexpr T kIntegral = Bits<T>{1} << Exponential<T>::kMantissa;

template <class T>
JAXRNN_INLINE Vec<Bits<T>> bits(Vec<T> x) {
  return (Vec<Bits<T>>)x;
}

template <class T>
JAXRNN_INLINE Vec<T> magnitude(Vec<T> x) {
  return (Vec<T>)(bits<T>(x) & ~kSign<T>);
}

// Sets the sign bit of y wherever x has it.
template <class T>
JAXRNN_INLINE Vec<T> signed_like(Vec<T> x, Vec<T> y) {
  return (Vec<T>)(bits<T>(y) | (bits<T>(x) & kSign<T>));
}

// The polynomial whose coefficients, from the constant up, start at series[kFirst].
template <int kFirst = 0, class T, int kCount, class Series>
JAXRNN_INLINE Bundle<T, kCount> polynomial(const Bundle<T, kCount>& x, const Series& series) {
  constexpr int kLast = std::tuple_size_v<Series> - 1;
  Bundle<T, kCount> sum = T(series[kLast]);
#pragma GCC unroll 16
  for (int i = kLast - 1; i >= kFirst; --i) sum = sum * x + T(series[i]);
  return sum;
}

// exp(head + tail) = 2^n (1 + fraction). `rounded` has n's biased exponent in its low bits.
template <class V>
struct Reduced {
  V rounded, fraction;
};

template <class T>
constexpr T kRounder = T(1.5) * kIntegral<T> + Exponential<T>::kBias;

// Unlike split_exp, this takes ln(2) in two parts, and so stays accurate far from zero. Without a
// tail, the additions of -0 compile to nothing.
template <class T, int kCount>
JAXRNN_INLINE auto reduce_exp(const Bundle<T, kCount>& head,
                              const Bundle<T, kCount>& tail = T(-0.0)) {
  using V = Bundle<T, kCount>;
  constexpr bool kSingle = std::is_same_v<T, float>;
  constexpr T kHigh = kSingle ? 0x1.62ep-1 : 0x1.62e42ffp-1;  // short, so that n times it is exact
  constexpr T kLow = kSingle ? 3.194618494530943e-5 : -4.2009150726810847e-11;
  V rounded = (head + tail) * T(1 / kLn2) + kRounder<T>;
  V n = rounded - kRounder<T>;
  V r = ((head - n * kHigh) + tail) - n * kLow;
  return Reduced<V>{rounded, (r * r) * polynomial<1>(r, Exponential<T>::kSeries) + r};
}

template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> power_of_two(const Bundle<T, kCount>& rounded) {
  return Bundle<T, kCount>::of([&](int i) JAXRNN_LAMBDA {
    return (Vec<T>)(bits<T>(rounded[i]) << Exponential<T>::kMantissa);
  });
}

template <bool kMinusOne, class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> exponential(const Bundle<T, kCount>& given) {
  using V = Bundle<T, kCount>;
  constexpr int kBias = Exponential<T>::kBias;
  // At the lower bound the scale is zero, and at the upper the result overflows.
  constexpr T kLow = -kBias * kLn2, kHigh = (kBias + 1.25) * kLn2;
  const auto e =
      reduce_exp(V::of([&](int i) JAXRNN_LAMBDA { return clamp<T>(given[i], kLow, kHigh); }));
  // The largest finite results have a scale that is not finite, so they are halved and doubled.
  V capped = V::of([&](int i) JAXRNN_LAMBDA {
    return clamp<T>(e.rounded[i], kRounder<T> - kBias, kRounder<T> + kBias);
  });
  V scale = power_of_two(capped);
  // exp scales last, or a subnormal scale * fraction would be flushed out of a normal result.
  V y = kMinusOne ? scale * e.fraction + (scale - 1) : scale * (e.fraction + 1);
  return y * (e.rounded - capped) + y;
}

// Minimax fits of log1p(f) for sqrt(1/2) <= 1 + f <= sqrt(2). For float it is f + f^2 P(f), with a
// relative error of 4.2e-9. For double it is 2 s + s^3 P(s^2), where s = f / (2 + f), to 1.2e-18.
constexpr std::array<float, 9> kLogFloat{-0.49999988, 0.33333322,  -0.250016,
                                         0.20002198,  -0.16609018, 0.14178015,
                                         -0.13239127, 0.12923475,  -0.07652549};
constexpr std::array<double, 7> kLogDouble{
    0.6666666666666734, 0.39999999999416697, 0.28571428742012206, 0.22222198606797675,
    0.1818356276027203, 0.1531408713180306,  0.14795611005014656};

template <bool kPlusOne, class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> logarithm(const Bundle<T, kCount>& x) {
  using V = Bundle<T, kCount>;
  using Limits = std::numeric_limits<T>;
  constexpr int kMantissa = Exponential<T>::kMantissa, kBias = Exponential<T>::kBias;
  constexpr Bits<T> kFraction = (Bits<T>{1} << kMantissa) - 1;
  const Bits<T> one = bit_cast<Bits<T>>(T(1)), root = bit_cast<Bits<T>>(T(0.7071067811865476));

  // u = 2^n (1 + f). The shift makes the exponent step at sqrt(2) in place of 2.
  V u = kPlusOne ? x + 1 : x;
  const auto shifted = [&](int i) JAXRNN_LAMBDA { return bits<T>(u[i]) + (one - root); };
  V n = V::of([&](int i) JAXRNN_LAMBDA {
    return (Vec<T>)(shifted(i) >> kMantissa | bit_cast<Bits<T>>(kIntegral<T>)) -
           (kIntegral<T> + kBias);
  });
  V f = V::of([&](int i) JAXRNN_LAMBDA { return (Vec<T>)((shifted(i) & kFraction) + root) - 1; });
  if constexpr (kPlusOne) {  // puts back what the sum rounded away, divided by 2^n
    f += (x - (u - 1)) * V::of([&](int i) JAXRNN_LAMBDA {
           return (Vec<T>)(~shifted(i) & ~(kSign<T> | kFraction)) * T(0.5);
         });
  }

  V y;
  if constexpr (std::is_same_v<T, float>) {
    y = (f * f) * polynomial(f, kLogFloat) + f;
  } else {  // 2 s = f - s f, which keeps the division's error out of the leading term
    V s = f / (f + 2), square = s * s;
    y = f - s * (f - square * polynomial(square, kLogDouble));
  }
  y += n * T(kLn2);
  return V::of([&](int i) JAXRNN_LAMBDA {
    Vec<T> result = u[i] < Limits::infinity() ? y[i] : u[i];
    result = u[i] < Limits::min() ? splat(-Limits::infinity()) : result;
    return (Vec<T>)(bits<T>(result) | (Vec<Bits<T>>)(u[i] <= -Limits::min()));  // all ones is NaN
  });
}

// From 0 to 1, log1p(t) = t + t^2 P(t), with a relative error of 5.2e-9.
constexpr std::array<float, 9> kLogToTwo{-0.4999993,   0.33330512,  -0.24958587,
                                         0.196954,     -0.15355395, 0.106805526,
                                         -0.057664413, 0.020204568, -0.0033184686};

// Minimax fits. Up to 1, erf(x) = x + x P(x^2), with a relative error of 1.4e-9.
constexpr std::array<float, 7> kErfNear{0.12837917,   -0.37612626,    0.11283579,  -0.026853347,
                                        0.0051871617, -0.00079978403, 7.8068195e-5};
// From 1 to 4, erf(x) = 1 - exp(P(x - 1)), to 1.6e-8.
constexpr std::array<float, 6> kErfFar{-1.8496056,  -2.63896,    -0.8432181,
                                       -0.04104715, 0.009046319, -0.0011569681};
// From 0 to 9.3, erfc(x) = exp(-x^2) (1 - u) (1 + u P(u)), where u = x / (x + 2), to 4.6e-8.
constexpr std::array<float, 8> kErfc{-1.2567528,   0.48627153,  0.21453582, -0.11758018,
                                     -0.026373649, -0.14471717, 0.18486604, -0.05815949};
// Up to pi / 4, sin(r) = r + r^3 P(r^2), to 4.2e-9, and cos(r) = 1 + r^2 P(r^2), to 1.2e-10.
constexpr std::array<float, 3> kSine{-0.16666654, 0.008332106, -0.00019507844};
constexpr std::array<float, 4> kCosine{-0.5, 0.041666646, -0.0013887306, 2.443167e-05};

template <bool kCos, class T>
JAXRNN_INLINE T libm_sine(T x) {
  return kCos ? std::cos(x) : std::sin(x);
}

template <bool kCos, int kCount>
JAXRNN_INLINE Bundle<double, kCount> sine(const Bundle<double, kCount>& x) {
  return lanewise(x, [](double lane) { return libm_sine<kCos>(lane); });
}

template <bool kCos, int kCount>
JAXRNN_INLINE Bundle<float, kCount> sine(const Bundle<float, kCount>& x) {
  using V = Bundle<float, kCount>;
  // The parts of pi / 2. Up to the limit, n times each but the last is exact.
  constexpr float kParts[] = {0x1.92p0, 0x1.fb4p-12, 0x1.444p-24, 0x1.68c234p-39};
  constexpr float kLimit = 8192, kShift = 1.5f * kIntegral<float> + kCos;  // cos is a quadrant on

  V size = V::of([&](int i) JAXRNN_LAMBDA { return magnitude<float>(x[i]); });
  V rounded = size * 0.63661977f + kShift, n = rounded - kShift;
  V r = size - n * kParts[0] - n * kParts[1] - n * kParts[2] - n * kParts[3], square = r * r;
  V even = (square * r) * polynomial(square, kSine) + r;
  V odd = square * polynomial(square, kCosine) + 1;
  V y = V::of([&](int i) JAXRNN_LAMBDA {
    const auto quadrant = bits<float>(rounded[i]);
    const auto sign = kCos ? quadrant << 30 : quadrant << 30 ^ bits<float>(x[i]);
    const Vec<float> chosen = (quadrant & 1) == 0 ? even[i] : odd[i];
    return (Vec<float>)(bits<float>(chosen) ^ (sign & kSign<float>));
  });

  Vec<std::uint64_t> beyond{};
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) beyond |= (Vec<std::uint64_t>)(size[i] > kLimit);
  std::uint64_t any = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kLanes<std::uint64_t>; ++i) any |= beyond[i];
  if (__builtin_expect(any == 0, true)) return y;
  return lanewise(x, y, [](float lane, float near) {
    return std::abs(lane) > kLimit ? libm_sine<kCos>(lane) : near;
  });
}

// Numbered as x86 numbers them.
enum Rounding { kNearest, kDown, kUp };

template <Rounding kMode, class T>
JAXRNN_INLINE Vec<T> to_integer(Vec<T> x) {
  [[maybe_unused]] constexpr bool kSingle = std::is_same_v<T, float>;
#if defined(__AVX512F__)
  if constexpr (kSingle) {
    return _mm512_roundscale_ps(x, kMode | _MM_FROUND_NO_EXC);
  } else {
    return _mm512_roundscale_pd(x, kMode | _MM_FROUND_NO_EXC);
  }
#elif defined(__AVX2__) && !defined(JAXRNN_EMULATE_AVX512)
  if constexpr (kSingle) {
    return _mm256_round_ps(x, kMode | _MM_FROUND_NO_EXC);
  } else {
    return _mm256_round_pd(x, kMode | _MM_FROUND_NO_EXC);
  }
#elif defined(__aarch64__) && !defined(JAXRNN_EMULATE_AVX512)
  if constexpr (kSingle) {
    return kMode == kDown ? vrndmq_f32(x) : kMode == kUp ? vrndpq_f32(x) : vrndnq_f32(x);
  } else {
    return kMode == kDown ? vrndmq_f64(x) : kMode == kUp ? vrndpq_f64(x) : vrndnq_f64(x);
  }
#else
  const Vec<T> size = magnitude<T>(x);
  Vec<T> y = signed_like<T>(x, size < kIntegral<T> ? (size + kIntegral<T>)-kIntegral<T> : size);
  if constexpr (kMode == kDown) y = y > x ? y - 1 : y;
  if constexpr (kMode == kUp) y = signed_like<T>(x, y < x ? y + 1 : y);
  return y;
#endif
}

template <Rounding kMode, class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> to_integers(const Bundle<T, kCount>& x) {
  return x.of([&](int i) JAXRNN_LAMBDA { return to_integer<kMode, T>(x[i]); });
}

template <class T>
JAXRNN_INLINE Vec<T> square_root(Vec<T> x) {
  [[maybe_unused]] constexpr bool kSingle = std::is_same_v<T, float>;
#if defined(__AVX512F__)
  if constexpr (kSingle) return _mm512_sqrt_ps(x);
  if constexpr (!kSingle) return _mm512_sqrt_pd(x);
#elif defined(JAXRNN_EMULATE_AVX512) || !(defined(__x86_64__) || defined(__aarch64__))
  for (int i = 0; i < kLanes<T>; ++i) x[i] = std::sqrt(x[i]);
  return x;
#elif defined(__AVX2__)
  if constexpr (kSingle) return _mm256_sqrt_ps(x);
  if constexpr (!kSingle) return _mm256_sqrt_pd(x);
#elif defined(__x86_64__)
  if constexpr (kSingle) return _mm_sqrt_ps(x);
  if constexpr (!kSingle) return _mm_sqrt_pd(x);
#else
  if constexpr (kSingle) return vsqrtq_f32(x);
  if constexpr (!kSingle) return vsqrtq_f64(x);
#endif
}

}  // namespace elementary

// Within 1.5 ulp. It is finite up to the logarithm of the largest T, and infinite above.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> exp(const Bundle<T, kCount>& x) {
  return elementary::exponential<false>(x);
}

// Within 2.5 ulp everywhere, near zero too. It overflows where exp does.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> expm1(const Bundle<T, kCount>& x) {
  const auto y = elementary::exponential<true>(x);
  return y.of([&](int i) JAXRNN_LAMBDA { return elementary::signed_like<T>(x[i], y[i]); });
}

// Within 2 ulp everywhere. It is -inf at zero, NaN below, and inf at inf.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> log(const Bundle<T, kCount>& x) {
  return elementary::logarithm<false>(x);
}

// Within 2 ulp everywhere, near zero too. It is -inf at -1, NaN below, and inf at inf.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> log1p(const Bundle<T, kCount>& x) {
  const auto y = elementary::logarithm<true>(x);
  return y.of([&](int i) JAXRNN_LAMBDA { return elementary::signed_like<T>(x[i], y[i]); });
}

// For float, within 2 ulp, but it is x itself below 1e-37 on a CPU that flushes subnormals and has
// no fused multiply-add. For double it is libm's.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> erf(const Bundle<T, kCount>& x) {
  using namespace elementary;
  using V = Bundle<T, kCount>;
  if constexpr (std::is_same_v<T, float>) {
    V size = V::of([&](int i) JAXRNN_LAMBDA { return clamp<T>(magnitude<T>(x[i]), 0, 4); });
    V near = size * polynomial(size * size, kErfNear) + size;
    const auto e = reduce_exp(polynomial(size - 1, kErfFar));
    V far = 1 - power_of_two(e.rounded) * (e.fraction + 1);
    return V::of(
        [&](int i) JAXRNN_LAMBDA { return signed_like<T>(x[i], size[i] > 1 ? far[i] : near[i]); });
  } else {
    return lanewise(x, [](T lane) { return std::erf(lane); });
  }
}

// For float, within 8 ulp until it underflows, near 9.2. For double it is libm's.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> erfc(const Bundle<T, kCount>& x) {
  using namespace elementary;
  using V = Bundle<T, kCount>;
  if constexpr (std::is_same_v<T, float>) {
    constexpr T kIsZero = 9.38;  // here the exponential's scale is zero
    V size = V::of([&](int i) JAXRNN_LAMBDA { return clamp<T>(magnitude<T>(x[i]), 0, kIsZero); });
    // The exponential would magnify the rounding of the square, but that of 12 bits is exact.
    V head = V::of([&](int i) JAXRNN_LAMBDA { return (Vec<T>)(bits<T>(size[i]) & ~0xfffu); });
    const auto e = reduce_exp(0 - head * head, (head - size) * (head + size));
    V inverse = 1 / (size + 2), u = size * inverse;
    V ratio = (u * polynomial(u, kErfc) + 1) * (inverse + inverse);
    V y = (ratio * e.fraction + ratio) * power_of_two(e.rounded);
    return V::of([&](int i) JAXRNN_LAMBDA { return x[i] < 0 ? 2 - y[i] : y[i]; });
  } else {
    return lanewise(x, [](T lane) { return std::erfc(lane); });
  }
}

// For float, both are within 2.5 ulp. Lanes beyond 8192 in size, and all doubles, go to libm.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> sin(const Bundle<T, kCount>& x) {
  return elementary::sine<false>(x);
}

template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> cos(const Bundle<T, kCount>& x) {
  return elementary::sine<true>(x);
}

// Correctly rounded. It is NaN below zero.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> sqrt(const Bundle<T, kCount>& x) {
  return x.of([&](int i) JAXRNN_LAMBDA { return elementary::square_root<T>(x[i]); });
}

// These three are exact everywhere, and keep the sign of a zero. `nearest` rounds halves to even.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> floor(const Bundle<T, kCount>& x) {
  return elementary::to_integers<elementary::kDown>(x);
}

template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> ceil(const Bundle<T, kCount>& x) {
  return elementary::to_integers<elementary::kUp>(x);
}

template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> nearest(const Bundle<T, kCount>& x) {
  return elementary::to_integers<elementary::kNearest>(x);
}

// log1p(exp(-|x|)), by which softplus exceeds relu. It is within 3 ulp. The exponential cannot
// overflow and the logarithm needs no reduction, so it costs half as much as the two functions.
template <class T, int kCount>
JAXRNN_INLINE Bundle<T, kCount> softplus_excess(const Bundle<T, kCount>& x) {
  using namespace elementary;
  const auto e = reduce_exp(Bundle<T, kCount>::of([&](int i) JAXRNN_LAMBDA {
    return clamp<T>(-magnitude<T>(x[i]), -Exponential<T>::kBias * kLn2, 0);
  }));
  const auto t = power_of_two(e.rounded) * (e.fraction + 1);
  if constexpr (std::is_same_v<T, float>) {
    return (t * t) * polynomial(t, kLogToTwo) + t;
  } else {
    return log1p(t);
  }
}

}  // namespace jaxrnn
