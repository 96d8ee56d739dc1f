// Prints this machine's float32 multiply-add peak in GFLOP/s, with a thread on every core.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));

// Enough independent sums to hide the instruction's latency.
constexpr int kSums = kLanes == 8 ? 12 : 24;
constexpr long kRepeats = 20'000'000;
volatile float scale = 0.5f, sink;

void spin() {
  Vec sums[kSums], a = Vec{} + scale;
  for (int i = 0; i < kSums; ++i) sums[i] = a + float(i);
  for (long n = 0; n < kRepeats; ++n) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * a + a;
  }
  for (int i = 0; i < kSums; ++i) a += sums[i];
  sink = a[0];
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  std::vector<double> rates;
  for (int round = 0; round < 4; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int i = 0; i < threads; ++i) team.emplace_back(spin);
    for (auto& thread : team) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    rates.push_back(2e-9 * threads * kRepeats * kSums * kLanes / took.count());
  }
  std::printf("%.1f\n", *std::max_element(rates.begin(), rates.end()));
}
