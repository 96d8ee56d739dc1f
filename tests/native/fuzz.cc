// The CPU kernels without XLA: `fuzz CASES MUTANTS [FIRST_SEED]`.
//
// A case replays a recorded call under a random division of the work, checks a row convolution, and
// tries MUTANTS damaged copies of the call. Each of those must be refused or run to its end; it is
// for the sanitizers to say whether it stayed in bounds.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "../../jaxrnn/backends/cpu/problem.h"
#include "calls.h"

using namespace jaxrnn;

namespace {

Index pick(std::mt19937& random, Index low, Index high) {
  return low + random() % (high - low + 1);
}

// Calls run(schedule) with helpers that come at once, on another thread, or too late.
template <class Run>
void with_pool(std::mt19937& random, Run run) {
  std::vector<std::thread> pool;
  std::vector<std::function<void()>> late;
  run([&](std::function<void()> work) {
    if (const unsigned fate = random() % 10; fate == 0)
      work();
    else if (fate < 5 && pool.size() < 3)
      pool.emplace_back(work);
    else
      late.push_back(work);
  });
  for (auto& thread : pool) thread.join();
  for (auto& work : late) work();
}

// Small integers make every sum exact. Now and then a call is large enough to be shared.
bool row_conv_passes(unsigned seed) {
  std::mt19937 random(seed);
  const Index steps = random() % (seed % 50 ? 40 : 4000), taps = 1 + random() % 24,
              features = 1 + random() % 150;
  std::vector<float> x(steps * features), kernel(taps * features), y(x.size(), NAN);
  for (auto* values : {&x, &kernel}) {
    for (float& value : *values) value = random() % 64;
  }
  std::vector<std::int32_t> remaining(steps);
  std::int32_t left = -2;
  for (std::int32_t& count : remaining) count = left = left > -2 ? left - 1 : int(random() % 60);
  const RowConvolution call{steps,   taps, features, x.data(), kernel.data(), remaining.data(),
                            y.data()};
  with_pool(random, [&](const Schedule& schedule) { run_row_convolution(call, {4, 0, schedule}); });
  for (Index i = 0; i < steps * features; ++i) {
    const Index t = i / features;
    for (Index k = 0; k < taps && k < remaining[t] && t + k < steps; ++k) {
      y[i] -= kernel[k * features + i % features] * x[i + k * features];
    }
    if (y[i] != 0) return std::puts("row convolution is wrong"), false;
  }
  return true;
}

void run_divided(Call& call, std::mt19937& random) {
  const int workers = pick(random, 1, pick(random, 0, 15) ? 6 : 64), slices = pick(random, 0, 4);
  with_pool(random, [&](const Schedule& schedule) { call.run({workers, slices, schedule}); });
}

template <class T>
T value_at(const Bytes& bytes, Index at) {
  T value;
  std::memcpy(&value, &bytes[at * sizeof(T)], sizeof(T));
  return value;
}

double from_float16(int bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? std::ldexp(fraction + 1024, exponent - 25)
                                     : std::ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

// NaN for a type that is not floating, whose bits must be equal.
double number_at(const Bytes& bytes, Type type, Index at) {
  if (type == kFloat32) return value_at<float>(bytes, at);
  if (type == kFloat64) return value_at<double>(bytes, at);
  if (type == kFloat16) return from_float16(value_at<std::uint16_t>(bytes, at));
  if (type != kBFloat16) return NAN;
  const std::uint32_t bits = std::uint32_t(value_at<std::uint16_t>(bytes, at)) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The bounds of tests/suite.py, for the narrowest type that a program has.
double tolerance_of(const Program& program) {
  constexpr double kBounds[kTypes] = {1.2e-5, 1e-13, 3.2e-2, 4e-3};
  double bound = kBounds[program.wide ? kFloat64 : kFloat32];
  for (const BufferType& buffer : program.buffers) bound = std::max(bound, kBounds[buffer.type]);
  for (const Matrix& matrix : program.matrices) bound = std::max(bound, kBounds[matrix.type]);
  return bound;
}

// Flags for the entries of an array of steps.
std::vector<bool> real_steps(const Call& call) {
  Problem p{call.sizes};
  const Bytes &lengths = call.arguments[0], &mask = call.arguments[1];
  if (!lengths.empty()) p.lengths = reinterpret_cast<const std::int32_t*>(lengths.data());
  if (!mask.empty()) p.mask = reinterpret_cast<const std::uint8_t*>(mask.data());
  std::vector<bool> real(p.members * p.batch * p.time);
  for (Index row = 0; row < p.members * p.batch; ++row) {
    for (Index t = 0; t < p.time; ++t) real[p.first_step(row) + t * p.inner] = p.is_real(row, t);
  }
  return real;
}

// The first value that differs by more than rounding, or -1.
Index first_difference(const Bytes& got, const Bytes& want, const BufferType& buffer,
                       const Program& program, const std::vector<bool>& real) {
  const bool saved = buffer.extent == kSaved;  // floats held as integers, with unwritten padding
  const Type type = !saved ? buffer.type : program.wide ? kFloat64 : kFloat32;
  const Index size = kTypeBytes[type], count = want.size() / size;
  const auto counts = [&](Index at) { return !saved || real[at / buffer.width]; };
  double largest = 1;
  for (Index at = 0; at < count; ++at) {
    const double value = std::abs(number_at(want, type, at));
    if (counts(at) && std::isfinite(value)) largest = std::max(largest, value);
  }
  const double bound = tolerance_of(program) * largest;
  for (Index at = 0; at < count; ++at) {
    if (!counts(at) || std::memcmp(&got[at * size], &want[at * size], size) == 0) continue;
    const double a = number_at(got, type, at), b = number_at(want, type, at);
    const bool both_nan = type <= kFloat16 && std::isnan(a) && std::isnan(b);
    if (!both_nan && !(std::abs(a - b) <= bound)) return at;
  }
  return -1;
}

bool replay_passes(const Call& recorded, std::mt19937& random) {
  Call call = recorded;
  // Large and finite in every type, so that a value left unwritten shows, even in place of a NaN.
  for (Bytes& result : call.results) std::fill(result.begin(), result.end(), 0x7b);
  run_divided(call, random);
  const std::vector<bool> real = real_steps(call);
  int index = 0;
  for (const Program& program : decode(call.words.data(), call.words.size())) {
    for (const BufferType& buffer : program.buffers) {
      if (!buffer.written) continue;
      const Bytes &got = call.results[index], &want = recorded.results[index];
      if (const Index at = first_difference(got, want, buffer, program, real); at >= 0) {
        return std::printf("value %ld of result %d is wrong\n", long(at), index), false;
      }
      ++index;
    }
  }
  return true;
}

// Damaged calls. Their buffers are made for the damaged program, or few would get past the checks.
class Mutator {
 public:
  Index refused = 0, ran = 0, skipped = 0;

  Mutator() : noise_(1 << 16) {
    for (char& byte : noise_) byte = random_();
  }

  void attempt(const Call& recorded, unsigned seed) {
    random_.seed(seed);
    std::vector<std::int32_t> words = recorded.words;
    for (Index left = one_in(4) ? pick(0, 4) : 1; left > 0 && !words.empty(); --left) damage(words);
    Call call{recorded.name, words};  // a copy has no spare capacity
    try {
      const std::vector<Program> programs = decode(call.words.data(), call.words.size());
      if (std::any_of(programs.begin(), programs.end(), is_enormous)) return void(++skipped);
      supply(call, programs);
      if (one_in(10)) damage(call.sizes);
      if (one_in(10)) damage(one_in(2) ? call.arguments : call.results);
      run_divided(call, random_);
      ++ran;
    } catch (const std::invalid_argument&) {
      ++refused;
    } catch (const std::bad_alloc&) {
      ++refused;
    }
  }

 private:
  Index pick(Index low, Index high) { return ::pick(random_, low, high); }
  bool one_in(Index count) { return pick(1, count) == 1; }

  static bool is_enormous(const Program& program) {
    double values = 0;
    for (const BufferType& b : program.buffers)
      values += b.width * (b.extent == kMembers ? 1 : 20.);
    for (const Register& r : program.registers) values += r.width * 20.;
    for (const Matrix& m : program.matrices) values += m.terms * m.columns;
    for (const Instruction& i : program.instructions)
      values += i.shape[0] * i.shape[1] * i.shape[2];
    return values > 1e6;
  }

  // A neighbour of `value`, or of a power of two up to 2^bits.
  Index boundary(Index value, int bits) {
    const std::uint64_t power = std::uint64_t{1} << pick(0, one_in(2) ? 6 : bits);
    const std::uint64_t centres[] = {
        std::uint64_t(value), value + power, value - power, power, -power, 0};
    return centres[pick(0, 5)] + pick(-1, 1);
  }

  void damage(std::vector<std::int32_t>& words) {
    const Index last = words.size() - 1;
    // The tables come first, and are a small share of the words.
    const Index at = pick(0, one_in(3) ? std::min<Index>(last, 150) : last);
    switch (pick(0, 15)) {
      case 0:
        words.erase(words.begin() + at);
        break;
      case 1:
        words.insert(words.begin() + at, std::int32_t(words[at]));
        break;
      case 2:
        words.resize(at);
        break;
      case 3:
        std::swap(words[at], words[pick(0, last)]);
        break;
      case 4:
        std::swap(words[at], words[std::min(last, at + pick(1, 5))]);
        break;
      case 5:
        words[at] ^= 1u << pick(0, 31);
        break;
      case 6:
        words[at] ^= 1u << pick(0, 4);
        break;
      case 7:
        words[at] += one_in(2) ? 1u : -1u;
        break;
      case 8:
        words[at] = words[pick(0, last)];
        break;
      case 9:
        replace_opcode(words, at);
        break;
      default:
        words[at] = boundary(words[at], 31);
    }
  }

  // Opcodes are hashes, which no other damage would hit. They are also the only large words.
  void replace_opcode(std::vector<std::int32_t>& words, Index from) {
    const auto found =
        std::find_if(words.begin() + from, words.end(), [](auto word) { return word > 1 << 20; });
    const Operations all = operations<float>();
    if (found != words.end()) *found = opcode(all.list[pick(0, all.count - 1)].name);
  }

  void damage(Sizes& sizes) {
    Index* const fields[] = {&sizes.members, &sizes.batch, &sizes.time, &sizes.inner};
    Index &field = *fields[pick(0, 3)], &other = *fields[pick(0, 3)];
    one_in(3) ? std::swap(field, other) : void(field = boundary(field, 63));
  }

  void damage(std::vector<Bytes>& buffers) {
    if (buffers.empty() || one_in(8)) return buffers.push_back(noise(pick(0, 8)));
    const Index last = buffers.size() - 1, at = pick(0, last), size = buffers[at].size();
    switch (pick(0, 3)) {
      case 0:
        buffers.erase(buffers.begin() + at);
        break;
      case 1:
        std::swap(buffers[at], buffers[pick(0, last)]);
        break;
      case 2:
        buffers[at] = noise(size * pick(0, 4) / 2);
        break;
      default:
        buffers[at] = noise(std::max<Index>(0, size + pick(-8, 8)));
    }
  }

  Bytes noise(Index count) {
    Bytes bytes(count);
    for (Index at = 0, part; at < count; at += part) {
      const Index from = pick(0, noise_.size() / 2);
      part = std::min<Index>(count - at, noise_.size() - from);
      std::memcpy(&bytes[at], &noise_[from], part);
    }
    return bytes;
  }

  void supply(Call& call, const std::vector<Program>& programs) {
    const Index members = one_in(8) ? 2 : 1, batch = pick(1, one_in(50) ? 70 : 4),
                time = pick(1, batch <= 4 && one_in(50) ? 70 : 3);
    const Index rows = members * batch, steps = rows * time;
    call.sizes = {members, batch, time, one_in(2) ? 1 : batch};
    Bytes lengths(one_in(2) ? 0 : 4 * rows), mask(one_in(2) ? 0 : steps);
    for (std::size_t at = 0; at < lengths.size(); at += 4) {
      const std::int32_t length = one_in(8) ? boundary(time, 31) : pick(0, time);
      std::memcpy(&lengths[at], &length, 4);
    }
    for (char& flag : mask) flag = one_in(4) ? 0 : random_();
    call.arguments = {lengths, mask};
    for (const Program& program : programs) {
      for (const BufferType& b : program.buffers) {
        const Index owners = b.written || one_in(2) ? members : 1;
        const Index entries = b.extent == kMembers ? owners : b.extent == kRows ? rows : steps;
        (b.written ? call.results : call.arguments).push_back(noise(entries * b.entry_bytes()));
      }
    }
  }

  std::mt19937 random_;
  Bytes noise_;
};

}  // namespace

int main(int count, char** arguments) {
  if (count < 3) return std::puts("usage: fuzz CASES MUTANTS [FIRST_SEED]"), 2;
  const unsigned cases = std::stoul(arguments[1]), mutants = std::stoul(arguments[2]),
                 first = count > 3 ? std::stoul(arguments[3]) : 0;
  const std::vector<Call> calls = recorded_calls();
  Mutator mutator;
  unsigned failed = 0;
  for (unsigned seed = first; seed < first + cases; ++seed) {
    std::mt19937 random(seed);
    const Call& call = calls[seed % calls.size()];
    if (!replay_passes(call, random) || !row_conv_passes(seed)) {
      ++failed, std::printf("  at seed %u, %s\n", seed, call.name.c_str());
    }
    for (unsigned i = 0; i < mutants; ++i) mutator.attempt(call, random());
  }
  std::printf("%u passed, %u failed, of %zu recorded calls\n", cases - failed, failed,
              calls.size());
  std::printf("mutants: %ld refused, %ld ran, %ld too large to run\n", long(mutator.refused),
              long(mutator.ran), long(mutator.skipped));
  return failed > 0;
}
