// The list of the interpreter's operations.
//
// The name of an elementwise operation ends in the forms of its inputs. Those that do the work of
// several are the common patterns of operations that _fusion.py looks for.

#include <cmath>
#include <iterator>
#include <limits>

#include "elementary.h"
#include "halves.h"
#include "sweeps.h"

namespace jaxrnn {
namespace {

template <class T>
struct Lanes {
  using V = Vec<T>;
  using I = Vec<Int<T>>;
  using U = Vec<std::make_unsigned_t<Int<T>>>;  // whose arithmetic wraps around
  using Limits = std::numeric_limits<Int<T>>;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  static JAXRNN_INLINE I i(V v) { return bit_cast<I>(v); }
  static JAXRNN_INLINE U u(V v) { return bit_cast<U>(v); }
  template <class Any>
  static JAXRNN_INLINE V v(Any lanes) {
    return bit_cast<V>(lanes);
  }

  static JAXRNN_INLINE V abs(V a) { return v(i(a) & Limits::max()); }
  static JAXRNN_INLINE V max(V a, V b) { return a != a ? a : a > b ? a : b; }
  static JAXRNN_INLINE V min(V a, V b) { return a != a ? a : a < b ? a : b; }

  // As in XLA, dividing by zero gives -1, and the one quotient that overflows wraps around.
  static V divide(V a, V b) {
    const I safe = (i(b) == 0) | (i(b) == -1) ? I{} + 1 : i(b);
    return v(i(b) == 0 ? I{} - 1 : i(b) == -1 ? i(v(-u(a))) : i(a) / safe);
  }

  // As in XLA, the conversion saturates, and NaN becomes 0.
  template <class To>
  static V to_integer(V a) {
    constexpr T kEnd = -T(std::numeric_limits<To>::min());
    const I whole = __builtin_convertvector((a > -kEnd) & (a < kEnd) ? a : V{}, I);
    const I low = I{} + Int<T>(std::numeric_limits<To>::min());
    return v(a >= kEnd ? ~low : a <= -kEnd ? low : whole);
  }

  static V log_add_exp(V a, V b) {
    const T high = max(a, b)[0], gap = std::abs(a[0] - b[0]);
    return splat<T>(gap != gap ? a[0] + b[0] : high + std::log1p(std::exp(-gap)));
  }

  // JAX's logaddexp, which has already formed the difference and the sum of a and b.
  template <class B>
  static JAXRNN_INLINE B log_add_exp(const B& a, const B& b, const B& gap, const B& sum) {
    const B excess = softplus_excess(gap);
    return B::of([&](int n) JAXRNN_LAMBDA {
      return gap[n] != gap[n] ? sum[n] : max(a[n], b[n]) + excess[n];
    });
  }
};

constexpr unsigned scalars(std::string_view forms) {
  unsigned bits = 0;
  for (std::size_t i = 0; i < forms.size(); ++i) bits |= unsigned(forms[i] == 's') << i;
  return bits;
}

// An expression in the bundles a, b, c and d, which is run on `widest` vectors at a time.
#define BUNDLES(name, forms, widest, ...)                                                     \
  {name "." forms, "v" forms, false, [](const Sweep& s) {                                     \
     map_lines<T, sizeof(forms) - 1, scalars(forms), sizeof(T) == 4 ? widest : 1>(            \
         s, [](const auto& a, [[maybe_unused]] const auto& b, [[maybe_unused]] const auto& c, \
               [[maybe_unused]] const auto& d) JAXRNN_LAMBDA { return __VA_ARGS__; });        \
   }}

// An expression in the vectors a, b and c.
#define VECTORS(name, forms, widest, ...)                                                  \
  BUNDLES(name, forms, widest,                                                             \
          std::decay_t<decltype(a)>::of([&, &x = a, &y = b, &z = c](int n) JAXRNN_LAMBDA { \
            [[maybe_unused]] const Vec<T> a = x[n], b = y[n], c = z[n];                    \
            return L::v(__VA_ARGS__);                                                      \
          }))

// A function of the standard library, called for each lane.
#define UNARY(name, function) \
  BUNDLES(name, "v", 1, lanewise(a, [](T x) -> T { return function(x); }))
#define BINARY(name, function) \
  BUNDLES(name, "vv", 1, lanewise(a, b, [](T x, T y) -> T { return function(x, y); }))

#define JOIN(...) [](Vec<T> a, Vec<T> b) JAXRNN_LAMBDA { return L::v(__VA_ARGS__); }
#define SCAN(name, ...) \
  {name, "aa", false, [](const Sweep& s) { scan_lines<T>(s, JOIN(__VA_ARGS__)); }}
#define REDUCTIONS(name, neutral, ...)                                               \
  {name "_inner.v", "sv", false,                                                     \
   [](const Sweep& s) { reduce_lines<T, 1>(s, L::v(neutral), JOIN(__VA_ARGS__)); }}, \
      {name "_outer.v", "vv", true,                                                  \
       [](const Sweep& s) { fold_lines<T, 1, 0, 2>(s, JOIN(__VA_ARGS__)); }},        \
      SCAN("cum" name ".a", __VA_ARGS__)

}  // namespace

template <class T>
Operations operations() {
  using L = Lanes<T>;
  using I = typename L::I;
  using V = Vec<T>;
  static const Operation kList[] = {
      // Moving values.
      BUNDLES("copy", "v", 4, a),
      BUNDLES("copy", "s", 4, a),
      SCAN("copy.a", (void(a), b)),
      VECTORS("select", "vvv", 2, L::i(a) < 0 ? b : c),
      VECTORS("select", "svv", 2, L::i(a) < 0 ? b : c),

      // Arithmetic.
      BUNDLES("add", "vv", 4, a + b),
      BUNDLES("add", "sv", 4, a + b),
      BUNDLES("sub", "vv", 4, a - b),
      BUNDLES("sub", "vs", 4, a - b),
      BUNDLES("mul", "vv", 4, a * b),
      BUNDLES("mul", "sv", 4, a * b),
      BUNDLES("div", "vv", 2, a / b),
      BUNDLES("div", "vs", 2, a / b),
      BUNDLES("one_minus", "v", 2, 1 - a),
      BUNDLES("one_minus_square", "v", 2, 1 - a * a),
      BUNDLES("sigmoid_slope", "v", 2, a - a * a),
      VECTORS("neg", "v", 2, -a),
      VECTORS("abs", "v", 2, L::abs(a)),
      VECTORS("sign", "v", 1,
              a > 0   ? splat<T>(1)
              : a < 0 ? splat<T>(-1)
                      : a),
      VECTORS("max", "vv", 2, L::max(a, b)),
      VECTORS("min", "vv", 2, L::min(a, b)),
      VECTORS("eq", "vv", 2, a == b),
      VECTORS("ne", "vv", 2, a != b),
      VECTORS("lt", "vv", 2, a < b),
      VECTORS("le", "vv", 2, a <= b),

      // Patterns.
      BUNDLES("add_add", "vvv", 4, a + b + c),
      BUNDLES("mul_mul", "vvv", 4, a * b * c),
      BUNDLES("mul_add", "vvv", 4, a * b + c),
      BUNDLES("mul_add", "svv", 4, a * b + c),
      BUNDLES("mul_sub", "vvv", 2, a * b - c),
      BUNDLES("sub_mul", "vvv", 2, a - b * c),
      BUNDLES("mul_add_mul", "vvvv", 4, a * b + c * d),
      BUNDLES("mul_add_mul", "svsv", 2, a * b + c * d),
      BUNDLES("mul_one_minus", "vv", 4, a * (1 - b)),
      BUNDLES("blend", "vvv", 4, a * b + (1 - a) * c),
      BUNDLES("sigmoid_add", "vv", 4, sigmoid(a + b)),
      BUNDLES("tanh_add", "vv", 4, tanh(a + b)),
      BUNDLES("tanh_mul_add", "vvv", 4, tanh(a * b + c)),
      BUNDLES("mul_tanh", "vv", 4, a * tanh(b)),
      BUNDLES("through_sigmoid", "vv", 4, a * (b - b * b)),
      BUNDLES("through_tanh", "vv", 4, a * (1 - b * b)),
      BUNDLES("mul_through_sigmoid", "vvv", 4, a * b * (c - c * c)),
      BUNDLES("mul_through_tanh", "vvv", 4, a * b * (1 - c * c)),
      BUNDLES("mul_through_tanh_add", "vvvv", 4, a * b * (1 - c * c) + d),
      BUNDLES("blend_through_sigmoid", "vvvv", 4, (a * b - a * c) * (d - d * d)),
      BUNDLES("rest_through_tanh", "vvv", 4, a * (1 - b) * (1 - c * c)),
      BUNDLES("exp_sub", "vv", 4, exp(a - b)),
      BUNDLES("exp_mul", "vv", 4, exp(a * b)),
      BUNDLES("log_add_exp", "vvvv", 4, L::log_add_exp(a, b, c, d)),
      VECTORS("replace", "vvv", 2, a == b ? c : a),
      VECTORS("clamp", "vvv", 2, L::min(L::max(a, b), c)),

      // Functions.
      BUNDLES("sigmoid", "v", 4, sigmoid(a)),
      BUNDLES("tanh", "v", 4, tanh(a)),
      BUNDLES("exp", "v", 4, exp(a)),
      BUNDLES("expm1", "v", 1, expm1(a)),
      BUNDLES("log", "v", 2, log(a)),
      BUNDLES("log1p", "v", 2, log1p(a)),
      BUNDLES("erf", "v", 1, erf(a)),
      BUNDLES("erfc", "v", 1, erfc(a)),
      BUNDLES("sin", "v", 1, sin(a)),
      BUNDLES("cos", "v", 1, cos(a)),
      BUNDLES("sqrt", "v", 1, sqrt(a)),
      BUNDLES("rsqrt", "v", 1, 1 / sqrt(a)),
      BUNDLES("floor", "v", 1, floor(a)),
      BUNDLES("ceil", "v", 1, ceil(a)),
      BUNDLES("nearest", "v", 1, nearest(a)),
      UNARY("round", std::round),
      UNARY("cbrt", std::cbrt),
      UNARY("tan", std::tan),
      UNARY("asin", std::asin),
      UNARY("acos", std::acos),
      UNARY("atan", std::atan),
      UNARY("sinh", std::sinh),
      UNARY("cosh", std::cosh),
      UNARY("asinh", std::asinh),
      UNARY("acosh", std::acosh),
      UNARY("atanh", std::atanh),
      BINARY("atan2", std::atan2),
      BINARY("hypot", std::hypot),
      BINARY("nextafter", std::nextafter),
      BINARY("pow", std::pow),
      BINARY("rem", std::fmod),

      // Integers and booleans.
      VECTORS("and", "vv", 2, L::i(a) & L::i(b)),
      VECTORS("or", "vv", 1, L::i(a) | L::i(b)),
      VECTORS("xor", "vv", 1, L::i(a) ^ L::i(b)),
      VECTORS("add_int", "vv", 1, L::u(a) + L::u(b)),
      VECTORS("sub_int", "vv", 1, L::u(a) - L::u(b)),
      VECTORS("mul_int", "vv", 1, L::u(a) * L::u(b)),
      VECTORS("div_int", "vv", 1, L::divide(a, b)),
      VECTORS("rem_int", "vv", 1, L::u(a) - L::u(L::divide(a, b)) * L::u(b)),
      VECTORS("max_int", "vv", 1, L::i(a) > L::i(b) ? a : b),
      VECTORS("min_int", "vv", 1, L::i(a) < L::i(b) ? a : b),
      VECTORS("eq_int", "vv", 1, L::i(a) == L::i(b)),
      VECTORS("ne_int", "vv", 1, L::i(a) != L::i(b)),
      VECTORS("lt_int", "vv", 1, L::i(a) < L::i(b)),
      VECTORS("le_int", "vv", 1, L::i(a) <= L::i(b)),
      VECTORS("shift_left", "vv", 1,
              L::u(b) < L::kBits ? L::v(L::u(a) << (L::u(b) % L::kBits)) : V{}),
      VECTORS("shift_right", "vv", 1,
              L::i(a) >> (L::u(b) < L::kBits ? L::i(b) : I{} + (L::kBits - 1))),

      // Conversions. A conversion to a type that the values cannot be is never asked for.
      VECTORS("to_float", "v", 1, __builtin_convertvector(L::i(a), V)),
      VECTORS("to_int32", "v", 1, L::template to_integer<std::int32_t>(a)),
      VECTORS("to_int64", "v", 1, L::template to_integer<Int<T>>(a)),
      VECTORS("wrap_int32", "v", 1, L::i(L::v(L::u(a) << (L::kBits - 32))) >> (L::kBits - 32)),
      UNARY("round_float32", float),
      VECTORS("round_bfloat16", "v", 2, round_to<T>(Storage::kBFloat16, a)),
      VECTORS("round_float16", "v", 1, round_to<T>(Storage::kFloat16, a)),

      // Reductions.
      REDUCTIONS("sum", V{}, a + b),
      REDUCTIONS("prod", splat<T>(1), a * b),
      REDUCTIONS("max", splat(-L::kInfinity), L::max(a, b)),
      REDUCTIONS("min", splat(L::kInfinity), L::min(a, b)),
      REDUCTIONS("sum_int", I{}, L::u(a) + L::u(b)),
      REDUCTIONS("prod_int", I{} + 1, L::u(a) * L::u(b)),
      REDUCTIONS("max_int", I{} + L::Limits::min(), L::i(a) > L::i(b) ? a : b),
      REDUCTIONS("min_int", I{} + L::Limits::max(), L::i(a) < L::i(b) ? a : b),
      SCAN("cumlogsumexp.a", L::log_add_exp(a, b)),
      {"dot_inner.vv", "svv", false,
       [](const Sweep& s) { reduce_lines<T, 2>(s, V{}, JOIN(a + b)); }},
      {"dot_outer.vv", "vvv", true, [](const Sweep& s) { fold_lines<T, 2, 0>(s, JOIN(a + b)); }},
      {"dot_outer.sv", "vsv", true, [](const Sweep& s) { fold_lines<T, 2, 1>(s, JOIN(a + b)); }},
  };
  return {kList, std::size(kList)};
}

template Operations operations<float>();
template Operations operations<double>();

}  // namespace jaxrnn
