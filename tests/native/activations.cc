// Checks the kernels' sigmoid and tanh at every float32.

#include "../../jaxrnn/backends/cpu/activations.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

using namespace jaxrnn;

int main() {
  double worst_sigmoid = 0, worst_tanh = 0;
  bool nan_passes = true;
  for (std::uint64_t first = 0; first < 1ull << 32; first += kLanes<float>) {
    Bundle<float, 1> xs;
    for (int i = 0; i < kLanes<float>; ++i) {
      xs.vectors[0][i] = bit_cast<float>(std::uint32_t(first + i));
    }
    const Vec<float> sigmoids = sigmoid(xs)[0], tanhs = jaxrnn::tanh(xs)[0];
    for (int i = 0; i < kLanes<float>; ++i) {
      const double x = xs[0][i], size = std::abs(x);
      nan_passes &=
          std::isnan(x) == std::isnan(sigmoids[i]) && std::isnan(x) == std::isnan(tanhs[i]);
      if (std::isnan(x)) continue;
      // Outside this range the limits are within 1e-12 of the truth, and far quicker.
      const double e = size < 1e-6 ? 1 - x : size > 30 ? (x > 0 ? 0 : 1e30) : std::exp(-x);
      worst_sigmoid = std::max(worst_sigmoid, std::abs(sigmoids[i] - 1 / (1 + e)));
      worst_tanh = std::max(worst_tanh, std::abs(tanhs[i] - (1 - e * e) / (1 + e * e)));
    }
  }
  std::printf("largest errors: sigmoid %.3g, tanh %.3g\n", worst_sigmoid, worst_tanh);
  return !(nan_passes && worst_sigmoid < 1.5e-7 && worst_tanh < 1.5e-7);
}
