// Random calls of the CPU kernels against the oracle, without XLA: `fuzz CASES [FIRST_SEED]`.
//
// Every buffer is its own allocation of the exact size, so sanitizers see each stray access, and
// the program runs under qemu. Results start as NaN, so one left unwritten shows.

#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "../../jaxrnn/backends/cpu/backward.h"
#include "../../jaxrnn/backends/cpu/forward.h"
#include "../../jaxrnn/backends/cpu/row_conv.h"
#include "oracle.h"

using namespace jaxrnn;
using oracle::Number;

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
  const RowConv call{steps, taps, features, x.data(), kernel.data(), remaining.data(), y.data()};
  with_pool(random, [&](const Schedule& schedule) { call.run(4, schedule); });
  for (Index i = 0; i < steps * features; ++i) {
    const Index t = i / features;
    for (Index k = 0; k < taps && k < remaining[t] && t + k < steps; ++k) {
      y[i] -= kernel[k * features + i % features] * x[i + k * features];
    }
    if (y[i] != 0) return std::puts("row convolution is wrong"), false;
  }
  return true;
}

template <class T>
class Trial {
 public:
  Trial(unsigned seed, Storage storage) : random_(seed), storage_(storage) {}

  bool passes() {
    draw_sizes();
    xs_ = array(steps_ * p_.inputs, 1, storage_, pick(0, 3));
    p_.xs = xs_->stored();
    std::vector<Side> sides(pick(1, 2));
    for (Side& side : sides) draw(side);
    for (Index row = 0; row < rows_; ++row) {
      for (Index t = 0; t < p_.time; ++t) {
        const std::vector<T> poison(p_.inputs, NAN);
        if (!real(row, t)) p_.xs.write(place(row, t) * p_.inputs, p_.inputs, poison.data());
      }
    }
    run<Forward<T>>(sides, &Side::forward);
    run<Backward<T>>(sides, &Side::backward);
    return std::all_of(sides.begin(), sides.end(), [&](Side& side) { return check(side); });
  }

 private:
  // An input with its tangent and its gradient, or a result with its cotangent.
  struct Array {
    Storage storage;
    std::vector<char> bytes, partner;  // the partner is empty if it is not asked for, or zero
    oracle::Vector exact;

    Stored<T> stored() { return {bytes.empty() ? nullptr : bytes.data(), storage}; }
    Stored<T> other() { return {partner.empty() ? nullptr : partner.data(), storage}; }
    T* data() { return static_cast<T*>(stored().data); }
    T* other_data() { return static_cast<T*>(other().data); }
  };

  struct Side {
    Direction<T> forward, backward;
    std::map<std::string, Array*> in, out;
    std::vector<char> resets;
    std::vector<T> saved;
  };

  static constexpr double kTiny = 1e-30;

  Index pick(Index low, Index high) { return low + random_() % (high - low + 1); }
  Index size(Index usual, Index rare) { return pick(1, pick(0, 15) ? usual : rare); }
  double uniform() { return random_() / 2147483648.0 - 1; }
  static double read(Stored<T> array, Index at) {
    T value;
    return array.read(at, 1, &value), value;
  }

  Index place(Index row, Index t) const {
    const Index member = row / p_.batch, b = row % p_.batch;
    return member * p_.batch * p_.time + (p_.time_major ? t * p_.batch + b : b * p_.time + t);
  }

  bool real(Index row, Index t) const {
    return (lengths_.empty() || t < lengths_[row]) && (mask_.empty() || mask_[place(row, t)]);
  }

  void draw_sizes() {
    const char* names[] = {"lstm",
                           "lstm_peephole",
                           "lstm_projection",
                           "lstm_peephole_projection",
                           "gru_reset_after",
                           "gru_reset_before",
                           "tanh",
                           "relu"};
    name_ = names[pick(0, 7)];
    p_.cell = find_cell<T>(name_);
    p_.members = size(1, 3), p_.batch = size(7, 80), p_.time = size(5, 40);
    p_.inputs = size(10, 70), p_.units = size(20, 100);
    p_.outputs = projects() ? size(20, 50) : p_.units;
    p_.time_major = pick(0, 1);
    rows_ = p_.members * p_.batch, steps_ = rows_ * p_.time;
    lengths_.resize(pick(0, 1) * rows_), mask_.resize(pick(0, 1) * steps_);
    for (auto& length : lengths_) length = pick(0, 15) ? pick(0, p_.time) : std::int32_t(random_());
    for (auto& flag : mask_) flag = pick(0, 3) > 0;
    p_.lengths = lengths_.empty() ? nullptr : lengths_.data();
    p_.mask = mask_.empty() ? nullptr : reinterpret_cast<const bool*>(mask_.data());
  }

  bool projects() const { return name_.find("projection") != name_.npos; }

  Array* blank(Index count, Storage storage, bool present, bool partnered) {
    const Index bytes = count * (storage == Storage::kFull ? sizeof(T) : 2);
    return &arrays_.emplace_back(Array{storage, std::vector<char>(bytes * present, -1),
                                       std::vector<char>(bytes * partnered, -1),
                                       oracle::Vector(count)});
  }

  void fill(Stored<T> array, Index count, double scale) {
    std::vector<T> values(count);
    for (T& value : values) value = scale * uniform();
    if (array) array.write(0, count, values.data());
  }

  Array* array(Index count, double scale, Storage storage, bool differentiated) {
    Array* a = blank(count, storage, true, differentiated);
    fill(a->stored(), count, scale);
    for (Index i = 0; i < count; ++i)
      a->exact[i] = {read(a->stored(), i), differentiated * kTiny * uniform()};
    return a;
  }

  void draw(Side& s) {
    Direction<T>&f = s.forward, &b = s.backward;
    const auto input = [&](const std::string& name, Index count, Index fan_in, T*& value,
                           T*& gradient) {
      Array* a = s.in[name] = array(count, 1 / std::sqrt(fan_in), Storage::kFull, pick(0, 3));
      value = a->data(), gradient = a->other_data();
    };
    const auto weight = [&](const std::string& name, Index rows, Index columns,
                            T* Weights<T>::* field) {
      input(name, p_.members * rows * columns, rows, f.weights.*field, b.d_weights.*field);
    };
    const auto output = [&](const std::string& name, Index count, Storage storage) {
      Array* a = s.out[name] = blank(count, storage, pick(0, 3), pick(0, 2));
      fill(a->other(), count, 1);
      return a;
    };
    weight("input_kernel", p_.inputs, p_.gates(), &Weights<T>::input_kernel);
    weight("recurrent_kernel", p_.outputs, p_.gates(), &Weights<T>::recurrent_kernel);
    if (pick(0, 3)) weight("bias", 1, p_.gates(), &Weights<T>::bias);
    if (p_.cell->vectors && pick(0, 7))
      weight("vectors", p_.cell->vectors, p_.units, &Weights<T>::vectors);
    if (projects()) weight("projection", p_.units, p_.outputs, &Weights<T>::projection_kernel);
    s.resets.resize(pick(0, 1) * steps_);
    for (char& flag : s.resets) flag = pick(0, 3) == 0;
    for (const std::string part : {"h", "c"}) {
      if (part == "c" && !p_.cell->has_c) continue;
      const auto field = part == "h" ? &State<T>::h : &State<T>::c;
      const Index width = part == "h" ? p_.outputs : p_.units;
      input("initial." + part, rows_ * width, 1, f.initial.*field, b.initial.*field);
      if (!s.resets.empty())
        input("reset." + part, rows_ * width, 1, f.reset.*field, b.reset.*field);
      Array* final = output("final." + part, rows_ * width, Storage::kFull);
      Array* every = output("every." + part, steps_ * width, Storage::kFull);
      f.final.*field = final->data(), b.final.*field = final->other_data();
      f.every.*field = every->data(), b.every.*field = every->other_data();
    }
    Array* ys = output("ys", steps_ * p_.outputs, storage_);
    f.ys = ys->stored(), b.ys = ys->other();
    s.in["xs"] = &arrays_.emplace_back(*xs_);
    b.d_xs = s.in["xs"]->other();
    s.saved.resize(steps_ * p_.saved_width(), NAN);
    b.weights = f.weights, f.saved = b.saved = s.saved.data(), f.reverse = b.reverse = pick(0, 1);
    f.resets = b.resets =
        s.resets.empty() ? nullptr : reinterpret_cast<const bool*>(s.resets.data());
  }

  // The two passes divide the work differently.
  template <class Loop>
  void run(std::vector<Side>& sides, Direction<T> Side::* pass) {
    p_.directions.clear();
    for (Side& side : sides) p_.directions.push_back(side.*pass);
    const Threads threads{int(size(6, 64)), int(pick(0, 4))};
    with_pool(random_, [&](const Schedule& schedule) { run_tasks<Loop>(p_, threads, schedule); });
  }

  // Fills the results' `exact`, and returns how near a relu came to its kink.
  double expect(Side& s) {
    double nearest = 1;
    for (Index row = 0; row < rows_; ++row) {
      oracle::Cell cell{name_, p_.units, {}};
      for (auto& [name, a] : s.in)
        cell.weights[name] = &a->exact[a->exact.size() / p_.members * (row / p_.batch)];
      const auto get = [&](const std::string& name, Index at, Index width) {
        if (!s.in.count(name)) return oracle::Vector();
        return oracle::Vector(&s.in[name]->exact[at * width],
                              &s.in[name]->exact[at * width] + width);
      };
      const auto put = [&](const std::string& name, Index at, const oracle::Vector& v) {
        if (s.out.count(name)) std::copy(v.begin(), v.end(), &s.out[name]->exact[at * v.size()]);
      };
      oracle::Vector c = get("initial.c", row, p_.units), h = get("initial.h", row, p_.outputs);
      for (Index k = 0; k < p_.time; ++k) {
        const Index t = s.forward.reverse ? p_.time - 1 - k : k, at = place(row, t);
        if (!real(row, t)) continue;
        if (!s.resets.empty() && s.resets[at])
          c = get("reset.c", row, p_.units), h = get("reset.h", row, p_.outputs);
        cell.step(get("xs", at, p_.inputs), c, h);
        if (projects()) h = cell.times(h, "projection", p_.outputs);
        put("ys", at, h), put("every.h", at, h), put("every.c", at, c);
      }
      put("final.h", row, h), put("final.c", row, c);
      nearest = std::min(nearest, cell.nearest_kink);
    }
    return nearest;
  }

  bool check(Side& s) {
    // The bounds of tests/suite.py.
    const double tolerance = storage_ == Storage::kBFloat16  ? 3.2e-2
                             : storage_ == Storage::kFloat16 ? 4e-3
                             : sizeof(T) == 4                ? 1.2e-5
                                                             : 1e-13;
    const bool smooth = expect(s) > tolerance;
    double slope = 0, got = 0, norm = 0;
    for (auto& [name, a] : s.out) {
      double largest = 1;
      for (Number value : a->exact) largest = std::max(largest, std::abs(value.real()));
      for (std::size_t i = 0; i < a->exact.size(); ++i) {
        if (a->other()) slope += read(a->other(), i) * a->exact[i].imag() / kTiny;
        if (a->stored() &&
            !(std::abs(read(a->stored(), i) - a->exact[i].real()) <= tolerance * largest)) {
          return std::printf("%s of %s is wrong\n", name.c_str(), name_.c_str()), false;
        }
      }
    }
    for (auto& [name, a] : s.in) {
      for (std::size_t i = 0; a->other() && i < a->exact.size(); ++i) {
        got += read(a->other(), i) * a->exact[i].imag() / kTiny;
        norm = std::hypot(norm, read(a->other(), i));
      }
    }
    if (std::isfinite(got) &&
        (!smooth || std::abs(got - slope) <= 3 * tolerance * std::max(1.0, norm)))
      return true;
    return std::printf("the slope of %s is %g, not %g\n", name_.c_str(), got, slope), false;
  }

  std::mt19937 random_;
  Storage storage_;
  std::string name_;
  Problem<T> p_;
  Index rows_, steps_;
  std::vector<std::int32_t> lengths_;
  std::vector<char> mask_;
  std::deque<Array> arrays_;
  Array* xs_;
};

int main(int count, char** arguments) {
  const unsigned cases = std::stoul(arguments[1]), first = count > 2 ? std::stoul(arguments[2]) : 0;
  unsigned failed = 0;
  for (unsigned seed = first; seed < first + cases; ++seed) {
    const bool passed = seed % 4 == 3 ? Trial<double>(seed, Storage::kFull).passes()
                                      : Trial<float>(seed, Storage(seed % 4)).passes();
    if (!passed || !row_conv_passes(seed)) ++failed, std::printf("  at seed %u\n", seed);
  }
  std::printf("%u passed, %u failed\n", cases - failed, failed);
  return failed > 0;
}
