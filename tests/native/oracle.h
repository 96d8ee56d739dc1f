// The recurrences one number at a time, sharing nothing with the kernels. Numbers are complex so
// that the imaginary part carries a derivative, as in tests/oracle.py.
#pragma once

#include <algorithm>
#include <complex>
#include <map>
#include <string>
#include <vector>

namespace oracle {

using Number = std::complex<double>;
using Vector = std::vector<Number>;

struct Cell {
  std::string name;
  long units;
  std::map<std::string, const Number*> weights;  // an absent one is zero
  double nearest_kink = 1;                       // relu's derivative means nothing close to zero

  Number at(const std::string& key, long index) const {
    return weights.count(key) ? weights.at(key)[index] : 0;
  }

  Vector times(const Vector& v, const std::string& key, long columns) const {
    Vector product(columns);
    const Number* matrix = weights.at(key);
    for (std::size_t i = 0; i < v.size(); ++i) {
      for (long j = 0; j < columns; ++j) product[j] += v[i] * matrix[i * columns + j];
    }
    return product;
  }

  static Number logistic(Number z) { return 0.5 + 0.5 * std::tanh(0.5 * z); }

  void step(const Vector& x, Vector& c, Vector& h) {
    const long n = units, columns = n * (name[0] == 'l' ? 4 : name[0] == 'g' ? 3 : 1);
    Vector a = times(x, "input_kernel", columns), u = times(h, "recurrent_kernel", columns);
    for (long j = 0; j < columns; ++j) a[j] += at("bias", j);
    if (name[0] == 'l') {
      h.resize(n);
      for (long j = 0; j < n; ++j) {
        const auto z = [&](long block) { return a[block * n + j] + u[block * n + j]; };
        c[j] = logistic(z(1) + at("vectors", n + j) * c[j]) * c[j] +
               logistic(z(0) + at("vectors", j) * c[j]) * std::tanh(z(2));
        h[j] = logistic(z(3) + at("vectors", 2 * n + j) * c[j]) * std::tanh(c[j]);
      }
    } else if (name[0] == 'g') {
      Vector reset(n), gated(n);
      for (long j = 0; j < n; ++j) reset[j] = logistic(a[j] + u[j]), gated[j] = reset[j] * h[j];
      const Vector before = times(gated, "recurrent_kernel", columns);
      for (long j = 0; j < n; ++j) {
        const Number past = name == "gru_reset_before"
                                ? before[2 * n + j]
                                : reset[j] * (u[2 * n + j] + at("vectors", j));
        const Number candidate = std::tanh(a[2 * n + j] + past);
        h[j] = candidate + logistic(a[n + j] + u[n + j]) * (h[j] - candidate);
      }
    } else {
      for (long j = 0; j < n; ++j) {
        const Number z = a[j] + u[j];
        if (name == "relu") nearest_kink = std::min(nearest_kink, std::abs(z.real()));
        h[j] = name == "tanh" ? std::tanh(z) : z.real() > 0 ? z : 0;
      }
    }
  }
};

}  // namespace oracle
