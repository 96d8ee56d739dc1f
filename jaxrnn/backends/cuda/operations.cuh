// A program's operations on single values, and the conversions from and to the arrays' types.
//
// Every value is a Real. An integer is held as its bits, and a boolean has all bits set or none.
// The source is compiled without contraction, so a value has the same bits wherever it is
// computed. The derivative of a maximum relies on that to find the maximum again.
#pragma once

using Wide = long long;
#if JAXRNN_WIDE
using Real = double;
using Int = long long;
using Unsigned = unsigned long long;
#define JAXRNN_MATH(name) name
#else
using Real = float;
using Int = int;
using Unsigned = unsigned;
#define JAXRNN_MATH(name) name##f
#endif
constexpr int kBits = 8 * sizeof(Real);

JAXRNN_DEVICE Real from_bits(Unsigned bits) { return with_bits(Int(bits)); }
JAXRNN_DEVICE Unsigned unsigned_of(Real value) { return Unsigned(bits_of(value)); }
JAXRNN_DEVICE Real truth(bool flag) { return with_bits(-Int(flag)); }

// Rounds to the nearest float whose last kDropped bits are zero, and a tie to the even one.
template <int kDropped>
JAXRNN_DEVICE float shorten(float value) {
  const unsigned bits = bits_of(value), low = (1u << kDropped) - 1;
  const unsigned rounded = bits + (low >> 1) + (bits >> kDropped & 1);
  return with_bits(int(value != value ? 0x7fc00000u : rounded & ~low));
}

// As in XLA, the conversion saturates, and NaN becomes 0.
template <class To>
JAXRNN_DEVICE Int to_integer(Real a) {
  constexpr To kLargest = To(~0ull >> (65 - 8 * sizeof(To)));
  constexpr Real kEnd = -Real(-kLargest - 1);
  return Int(a != a ? To(0) : a >= kEnd ? kLargest : a <= -kEnd ? -kLargest - 1 : To(a));
}

// As in XLA, dividing by zero gives -1, and the one quotient that overflows wraps around.
JAXRNN_DEVICE Unsigned quotient(Int a, Int b) {
  return b == 0 ? ~Unsigned(0) : b == -1 ? Unsigned(0) - Unsigned(a) : Unsigned(a / b);
}

#define JAXRNN_UNARY(name, ...) \
  JAXRNN_DEVICE Real op_##name(Real a) { return __VA_ARGS__; }
#define JAXRNN_BINARY(name, ...) \
  JAXRNN_DEVICE Real op_##name(Real a, Real b) { return __VA_ARGS__; }

// clang-format off
JAXRNN_UNARY(copy, a)
JAXRNN_DEVICE Real op_select(Real flag, Real a, Real b) { return bits_of(flag) < 0 ? a : b; }

// Arithmetic. An extremum of a NaN is NaN.
JAXRNN_BINARY(add, a + b)
JAXRNN_BINARY(sub, a - b)
JAXRNN_BINARY(mul, a * b)
JAXRNN_BINARY(div, a / b)
JAXRNN_BINARY(max, a != a || a > b ? a : b)
JAXRNN_BINARY(min, a != a || a < b ? a : b)
JAXRNN_BINARY(eq, truth(a == b))
JAXRNN_BINARY(ne, truth(a != b))
JAXRNN_BINARY(lt, truth(a < b))
JAXRNN_BINARY(le, truth(a <= b))
JAXRNN_UNARY(neg, -a)
JAXRNN_UNARY(sign, a > 0 ? Real(1) : a < 0 ? Real(-1) : a)
JAXRNN_UNARY(one_minus, 1 - a)
JAXRNN_UNARY(one_minus_square, 1 - a * a)
JAXRNN_UNARY(sigmoid_slope, a - a * a)

// Functions.
JAXRNN_UNARY(abs, JAXRNN_MATH(fabs)(a))
JAXRNN_UNARY(acos, JAXRNN_MATH(acos)(a))
JAXRNN_UNARY(acosh, JAXRNN_MATH(acosh)(a))
JAXRNN_UNARY(asin, JAXRNN_MATH(asin)(a))
JAXRNN_UNARY(asinh, JAXRNN_MATH(asinh)(a))
JAXRNN_UNARY(atan, JAXRNN_MATH(atan)(a))
JAXRNN_UNARY(atanh, JAXRNN_MATH(atanh)(a))
JAXRNN_UNARY(cbrt, JAXRNN_MATH(cbrt)(a))
JAXRNN_UNARY(ceil, JAXRNN_MATH(ceil)(a))
JAXRNN_UNARY(cos, JAXRNN_MATH(cos)(a))
JAXRNN_UNARY(cosh, JAXRNN_MATH(cosh)(a))
JAXRNN_UNARY(erf, JAXRNN_MATH(erf)(a))
JAXRNN_UNARY(erfc, JAXRNN_MATH(erfc)(a))
JAXRNN_UNARY(exp, JAXRNN_MATH(exp)(a))
JAXRNN_UNARY(expm1, JAXRNN_MATH(expm1)(a))
JAXRNN_UNARY(floor, JAXRNN_MATH(floor)(a))
JAXRNN_UNARY(log, JAXRNN_MATH(log)(a))
JAXRNN_UNARY(log1p, JAXRNN_MATH(log1p)(a))
JAXRNN_UNARY(nearest, JAXRNN_MATH(rint)(a))
JAXRNN_UNARY(round, JAXRNN_MATH(round)(a))
JAXRNN_UNARY(sin, JAXRNN_MATH(sin)(a))
JAXRNN_UNARY(sinh, JAXRNN_MATH(sinh)(a))
JAXRNN_UNARY(sqrt, JAXRNN_MATH(sqrt)(a))
JAXRNN_UNARY(tan, JAXRNN_MATH(tan)(a))
JAXRNN_UNARY(tanh, JAXRNN_MATH(tanh)(a))
JAXRNN_UNARY(rsqrt, 1 / op_sqrt(a))
JAXRNN_UNARY(sigmoid, 1 / (1 + op_exp(-a)))
JAXRNN_BINARY(atan2, JAXRNN_MATH(atan2)(a, b))
JAXRNN_BINARY(hypot, JAXRNN_MATH(hypot)(a, b))
JAXRNN_BINARY(nextafter, JAXRNN_MATH(nextafter)(a, b))
JAXRNN_BINARY(pow, JAXRNN_MATH(pow)(a, b))
JAXRNN_BINARY(rem, JAXRNN_MATH(fmod)(a, b))

// Integers and booleans. Unsigned arithmetic wraps around, as XLA's does.
JAXRNN_BINARY(and, with_bits(bits_of(a) & bits_of(b)))
JAXRNN_BINARY(or, with_bits(bits_of(a) | bits_of(b)))
JAXRNN_BINARY(xor, with_bits(bits_of(a) ^ bits_of(b)))
JAXRNN_BINARY(add_int, from_bits(unsigned_of(a) + unsigned_of(b)))
JAXRNN_BINARY(sub_int, from_bits(unsigned_of(a) - unsigned_of(b)))
JAXRNN_BINARY(mul_int, from_bits(unsigned_of(a) * unsigned_of(b)))
JAXRNN_BINARY(div_int, from_bits(quotient(bits_of(a), bits_of(b))))
JAXRNN_BINARY(rem_int, op_sub_int(a, op_mul_int(op_div_int(a, b), b)))
JAXRNN_BINARY(max_int, bits_of(a) > bits_of(b) ? a : b)
JAXRNN_BINARY(min_int, bits_of(a) < bits_of(b) ? a : b)
JAXRNN_BINARY(eq_int, truth(bits_of(a) == bits_of(b)))
JAXRNN_BINARY(ne_int, truth(bits_of(a) != bits_of(b)))
JAXRNN_BINARY(lt_int, truth(bits_of(a) < bits_of(b)))
JAXRNN_BINARY(le_int, truth(bits_of(a) <= bits_of(b)))
JAXRNN_BINARY(shift_left, from_bits(unsigned_of(b) < kBits ? unsigned_of(a) << bits_of(b) : 0))
JAXRNN_BINARY(shift_right,
              with_bits(bits_of(a) >> (unsigned_of(b) < kBits ? bits_of(b) : kBits - 1)))

// Conversions.
JAXRNN_UNARY(to_float, Real(bits_of(a)))
JAXRNN_UNARY(to_int32, with_bits(to_integer<int>(a)))
JAXRNN_UNARY(to_int64, with_bits(to_integer<Int>(a)))
JAXRNN_UNARY(wrap_int32, with_bits(Int(int(bits_of(a)))))
JAXRNN_UNARY(round_float32, float(a))
JAXRNN_UNARY(round_bfloat16, shorten<16>(a))
JAXRNN_UNARY(round_float16, from_float16(to_float16(a)))
// clang-format on

// How each reduction combines two values.
#define JAXRNN_JOIN(name, op) \
  JAXRNN_DEVICE Real join_##name(Real a, Real b) { return op_##op(a, b); }
JAXRNN_JOIN(sum, add)
JAXRNN_JOIN(prod, mul)
JAXRNN_JOIN(max, max)
JAXRNN_JOIN(min, min)
JAXRNN_JOIN(sum_int, add_int)
JAXRNN_JOIN(prod_int, mul_int)
JAXRNN_JOIN(max_int, max_int)
JAXRNN_JOIN(min_int, min_int)

JAXRNN_DEVICE Real join_logsumexp(Real a, Real b) {
  const Real gap = op_abs(a - b);
  return gap != gap ? a + b : op_max(a, b) + op_log1p(op_exp(-gap));
}

struct BFloat16 {
  unsigned short bits;
};

struct Float16 {
  unsigned short bits;
};

JAXRNN_DEVICE unsigned short to_bfloat16(float value) { return bits_of(shorten<16>(value)) >> 16; }

JAXRNN_DEVICE Real load(const float* from) { return *from; }
JAXRNN_DEVICE Real load(const double* from) { return *from; }
JAXRNN_DEVICE Real load(const int* from) { return with_bits(Int(*from)); }
JAXRNN_DEVICE Real load(const long long* from) { return with_bits(Int(*from)); }
JAXRNN_DEVICE Real load(const bool* from) { return truth(*from); }
JAXRNN_DEVICE Real load(const Float16* from) { return from_float16(from->bits); }
JAXRNN_DEVICE Real load(const BFloat16* from) { return with_bits(int(unsigned(from->bits) << 16)); }

JAXRNN_DEVICE void store(float* to, Real value) { *to = value; }
JAXRNN_DEVICE void store(double* to, Real value) { *to = value; }
JAXRNN_DEVICE void store(int* to, Real value) { *to = int(bits_of(value)); }
JAXRNN_DEVICE void store(long long* to, Real value) { *to = bits_of(value); }
JAXRNN_DEVICE void store(bool* to, Real value) { *to = bits_of(value) != 0; }
JAXRNN_DEVICE void store(Float16* to, Real value) { to->bits = to_float16(value); }
JAXRNN_DEVICE void store(BFloat16* to, Real value) { to->bits = to_bfloat16(value); }

// A step cannot start before its inputs arrive, so each load asks for a later step's too.
template <class T>
JAXRNN_DEVICE Real load_and_prefetch(const T* from, Wide ahead) {
  prefetch(from + ahead);
  return load(from);
}
