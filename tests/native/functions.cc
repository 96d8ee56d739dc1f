// Checks the kernels' elementary functions against libm in a wider type.
//
// `functions [STRIDE]` tries every STRIDE-th float32, a seeded sample of doubles, and in both types
// the neighbours of the arguments where a function changes its ways.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "../../jaxrnn/backends/cpu/elementary.h"

namespace {

using jaxrnn::bit_cast;
using jaxrnn::kLanes;

constexpr int kCount = 2, kSamples = 1 << 20;

template <class T>
using V = jaxrnn::Bundle<T, kCount>;
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float>, double, long double>;
template <class T>
using Limits = std::numeric_limits<T>;

enum Measure { kUlp, kAbsolute, kExact };

template <class T>
struct Function {
  const char* name;
  V<T> (*ours)(const V<T>&);
  Wide<T> (*truth)(Wide<T>);
  Measure measure;
  double bound;
  double worst = 0;
  T worst_at = 0;
};

template <class W>
W true_sigmoid(W x) {
  return 1 / (1 + std::exp(-x));
}

template <class W>
W true_excess(W x) {
  return std::log1p(std::exp(-std::abs(x)));
}

template <class T>
std::vector<Function<T>> functions() {
  constexpr bool kSingle = std::is_same_v<T, float>;
  constexpr double kLibm = 8;  // in ulp; it only has to show that the right function was called
#define OURS(name) #name, [](const V<T>& x) { return jaxrnn::name(x); }
#define FUNCTION(name, truth, measure, bound)                      \
  {                                                                \
    OURS(name), [](Wide<T> x) { return truth(x); }, measure, bound \
  }
  return {
      FUNCTION(sigmoid, true_sigmoid, kAbsolute, kSingle ? 1.5e-7 : 3e-16),
      FUNCTION(tanh, std::tanh, kAbsolute, kSingle ? 1.5e-7 : 3e-16),
      FUNCTION(exp, std::exp, kUlp, 1.5),
      FUNCTION(softplus_excess, true_excess, kUlp, 3),
      FUNCTION(expm1, std::expm1, kUlp, 2.5),
      FUNCTION(log, std::log, kUlp, 2),
      FUNCTION(log1p, std::log1p, kUlp, 2),
      FUNCTION(erf, std::erf, kUlp, kSingle ? 2 : kLibm),
      FUNCTION(erfc, std::erfc, kUlp, kSingle ? 8 : kLibm),
      FUNCTION(sin, std::sin, kUlp, kSingle ? 2.5 : kLibm),
      FUNCTION(cos, std::cos, kUlp, kSingle ? 2.5 : kLibm),
      // Rounding a wider root a second time could move it.
      {OURS(sqrt), [](Wide<T> x) -> Wide<T> { return std::sqrt(T(x)); }, kExact, 0},
      FUNCTION(floor, std::floor, kExact, 0),
      FUNCTION(ceil, std::ceil, kExact, 0),
      FUNCTION(nearest, std::nearbyint, kExact, 0),
  };
#undef FUNCTION
#undef OURS
}

// Infinite where a NaN, an infinity, a limit or the sign of a zero is wrong.
template <class T>
double error(const Function<T>& function, T x, T got) {
  constexpr double kWrong = Limits<double>::infinity();
  const Wide<T> truth = function.truth(x);
  const T rounded = truth;
  if (std::isnan(truth) || std::isnan(got)) {
    return std::isnan(truth) == std::isnan(got) ? 0 : kWrong;
  }
  if (function.measure == kExact || std::isinf(rounded) || std::isinf(x) || x == 0) {
    const bool sign_counts = function.measure != kAbsolute;
    return got == rounded && (!sign_counts || std::signbit(got) == std::signbit(rounded)) ? 0
                                                                                          : kWrong;
  }
  if (function.measure == kAbsolute) return std::abs(got - truth);
  if (got == 0 && std::abs(truth) < Limits<T>::min()) return 0;  // flushed
  const int exponent = std::ilogb(std::max<Wide<T>>(std::abs(truth), Limits<T>::min()));
  return std::ldexp(std::abs(got - truth), Limits<T>::digits - 1 - exponent);
}

template <class T>
class Checker {
 public:
  void add(T x) {
    xs_.vectors[filled_ / kLanes<T>][filled_ % kLanes<T>] = x;
    if (++filled_ < kCount * kLanes<T>) return;
    for (auto& function : functions_) check(function);
    filled_ = 0;
  }

  // Prints the largest errors, and says whether all are within their bounds.
  bool report(const char* type) {
    while (filled_ != 0) add(0);
    bool passed = true;
    for (const auto& f : functions_) {
      const bool within = f.worst <= f.bound;
      std::printf("%-6s %-7s %9.3g %-8s (bound %g) at %.*g%s\n", type, f.name, f.worst,
                  f.measure == kAbsolute ? "absolute" : "ulp", f.bound, Limits<T>::max_digits10,
                  f.worst_at, within ? "" : "  FAILED");
      passed &= within;
    }
    return passed;
  }

 private:
  void check(Function<T>& function) const {
    const V<T> ys = function.ours(xs_);
    for (int i = 0; i < kCount; ++i) {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const T x = xs_[i][lane], y = ys[i][lane];
        double found = error(function, x, y);
        if (std::fpclassify(x) == FP_SUBNORMAL) {  // may be read as zero
          found = std::min(found, error(function, std::copysign(T(0), x), y));
        }
        if (found > function.worst) function.worst = found, function.worst_at = x;
      }
    }
  }

  std::vector<Function<T>> functions_ = functions<T>();
  V<T> xs_ = T(0);
  int filled_ = 0;
};

template <class T>
void add_edges(Checker<T>& checker) {
  const auto add_around = [&](T centre, int steps) {
    for (T towards : {-Limits<T>::infinity(), Limits<T>::infinity()}) {
      T x = centre;
      for (int i = 0; i <= steps; ++i, x = std::nextafter(x, towards)) {
        checker.add(x);
        checker.add(-x);
      }
    }
  };
  const T min = Limits<T>::min(), max = Limits<T>::max(), integral = 1 / Limits<T>::epsilon();
  for (T x : {T(0), min, max, Limits<T>::infinity(), Limits<T>::quiet_NaN(), std::log(min),
              std::log(max), integral / 2, integral, integral * 2, std::sqrt(T(0.5)),
              std::sqrt(T(2)), 1 - std::sqrt(T(0.5)), std::sqrt(T(2)) - 1, T(8192)}) {
    add_around(x, 1000);
  }
  for (int i = 1; i <= 40; ++i) add_around(i * T(0.5), 10);
  for (int i = 1; i <= 2100; ++i) add_around(i * (jaxrnn::kLn2 / 2), 10);
  for (int i = 1; i <= 11000; ++i) add_around(i * std::atan(1.0), 2);
}

bool check_floats(std::uint64_t stride) {
  Checker<float> checker;
  add_edges(checker);
  for (std::uint64_t bits = 0; bits < 1ull << 32; bits += stride) {
    checker.add(bit_cast<float>(std::uint32_t(bits)));
  }
  return checker.report("float");
}

bool check_doubles() {
  Checker<double> checker;
  add_edges(checker);
  std::mt19937_64 random(0);
  const auto uniform = [&] { return std::int64_t(random()) * 0x1p-63; };  // from -1 to 1
  for (int i = 0; i < kSamples / 4; ++i) {
    checker.add(bit_cast<double>(random()));
    checker.add(uniform() * 2);
    checker.add(uniform() * 750);
    checker.add(std::ldexp(uniform(), i % 128 - 64));
  }
  return checker.report("double");
}

}  // namespace

int main(int argc, char** argv) {
  char* end = nullptr;
  const long long stride = argc > 1 ? std::strtoll(argv[1], &end, 10) : 1;
  if (argc > 2 || stride < 1 || (end && *end)) {
    std::fprintf(stderr, "usage: %s [STRIDE], where STRIDE is a positive integer\n", argv[0]);
    return 2;
  }
  const bool floats = check_floats(stride), doubles = check_doubles();
  return !(floats && doubles);
}
