// The divergence kernel for the CPU. interface.py defines what is computed; cpu_kernel.py calls this through ctypes.
// Logarithms are to base 2 until they leave.
#include <algorithm>
#include <limits>
#include <type_traits>

#include "simd.h"

struct Logits {  // a tensor of [rows, width], with its stride in elements
  void* data;
  int64_t stride;
  double softcap;
  int32_t dtype;
};

struct Pair {
  Logits student, teacher;
  const int64_t* labels;
  const void* numbers;  // the normalizers, or the factors that begin with them
  void* sums;
  int64_t rows, width, numbers_per_row;
  double scale, beta;
  int32_t kind, threads;
};

namespace {

enum Kind { kForward, kReverse, kJsd };
enum { kFloat16, kBFloat16, kFloat32, kFloat64 };
constexpr int64_t kBlock = 1024;  // summed in Real, before the sum moves to a double

// One row of either model. The two may differ in dtype, so it is looked up at each step, which predicts well.
template <class Real>
struct Row {
  char* data;
  int32_t dtype;
  Real cap, inverse_cap, shift, to_log2, log2_sum;

  Row(const Logits& logits, int64_t row, const Real* normalizer, double scale)
      : data(static_cast<char*>(logits.data) + row * logits.stride * std::max(2, 1 << logits.dtype)),
        dtype(logits.dtype),
        cap(logits.softcap),
        inverse_cap(logits.softcap ? 1 / logits.softcap : 0),
        shift(normalizer[0]),
        to_log2(scale * kLog2E),
        log2_sum(normalizer[1] * kLog2E) {}

  template <class Element>
  INLINE Element* at(int64_t i) const {
    return reinterpret_cast<Element*>(data) + i;
  }

  INLINE void read(int64_t i, Real& x) const {
    with_memory(dtype, [&](auto memory) { x = memory.get(at<typename decltype(memory)::Element>(i)); });
  }

  INLINE void read(int64_t i, Floats& x) const {
    if (dtype == kFloat32) {
      __builtin_prefetch(at<float>(i + kBlock));
      std::memcpy(&x, at<float>(i), sizeof x);
    } else {
      __builtin_prefetch(at<uint16_t>(i + kBlock));
      const Words words = load_halves(at<uint16_t>(i));
      x = dtype == kBFloat16 ? BFloat16::widen(words) : Float16::widen(words);
    }
  }

  INLINE void write(int64_t i, Real x) const {
    with_memory(dtype, [&](auto memory) { memory.put(at<typename decltype(memory)::Element>(i), canonical(x)); });
  }

  INLINE void write(int64_t i, Floats x) const {
    if (dtype == kFloat32) std::memcpy(at<float>(i), &x, sizeof x);
    else if (dtype == kBFloat16) store_halves(at<uint16_t>(i), BFloat16::narrow(x == x ? x : splat(NAN)));
    else store_halves(at<uint16_t>(i), Float16::narrow(x));
  }

  // The log-probability at column i, and the slope of the cap there.
  template <class F>
  INLINE F log2_prob(int64_t i, F& slope) const {
    F u;
    read(i, u);
    slope = F{} + 1;
    if (cap != 0) {
      const F squashed = tanh_of(u * inverse_cap);
      slope -= squashed * squashed;
      u = squashed * cap;
    }
    return (u - shift) * to_log2 - log2_sum;
  }
};

// Both models at one column, or at a vector of them.
template <Kind kKind, class F, class Real>
struct Column {
  F slope, log_q, log_p, q, p, log_m;

  INLINE Column(const Row<Real>& student, const Row<Real>& teacher, Real beta, int64_t i) {
    log_p = teacher.log2_prob(i, slope);
    log_q = student.log2_prob(i, slope);
    p = exp2_of(log_p);
    q = exp2_of(log_q);
    if constexpr (kKind == kForward) log_m = log_q;
    else if constexpr (kKind == kReverse) log_m = log_p;
    else log_m = log2_of(at_least(beta * p + (1 - beta) * q, F{} + std::numeric_limits<Real>::min()));
  }
};

template <class F>
INLINE F weighted(F probability, F value) {
  return probability == 0 ? F{} : probability * value;
}

// How much of a row is handled in vectors. fp64 is for checking, so it gets libm's accuracy.
int64_t vector_length(const Pair& pair, int64_t length) {
  return pair.student.dtype == kFloat64 || pair.teacher.dtype == kFloat64 ? 0 : length / kLanes * kLanes;
}

template <Kind kKind, class Real>
void sums_of_row(const Pair& pair, int64_t row) {
  const Real* normalizers = static_cast<const Real*>(pair.numbers) + row * pair.numbers_per_row;
  const Row<Real> student(pair.student, row, normalizers, pair.scale);
  const Row<Real> teacher(pair.teacher, row, normalizers + 2, pair.scale);
  const Real beta = pair.beta;
  const auto add = [=](int64_t i, auto& of_teacher, auto& of_student) {
    const Column<kKind, std::decay_t<decltype(of_teacher)>, Real> c(student, teacher, beta, i);
    if constexpr (kKind != kReverse) of_teacher += weighted(c.p, c.log_p - c.log_m);
    if constexpr (kKind != kForward) of_student += weighted(c.q, c.log_q - c.log_m);
  };

  const int64_t width = pair.labels[row] < 0 ? 0 : pair.width;
  double teacher_total = 0, student_total = 0;
  for (int64_t begin = 0; begin < width; begin += kBlock) {
    const int64_t end = std::min(width, begin + kBlock), body = begin + vector_length(pair, end - begin);
    Real of_teacher = 0, of_student = 0;
    if constexpr (std::is_same_v<Real, float>) {
      Floats teacher_lanes{}, student_lanes{};
      for (int64_t i = begin; i < body; i += kLanes) add(i, teacher_lanes, student_lanes);
      of_teacher = lane_sum(teacher_lanes);
      of_student = lane_sum(student_lanes);
    }
    for (int64_t i = body; i < end; ++i) add(i, of_teacher, of_student);
    teacher_total += of_teacher;
    student_total += of_student;
  }
  Real* sums = static_cast<Real*>(pair.sums) + row * 2;
  sums[0] = teacher_total / kLog2E;
  sums[1] = student_total / kLog2E;
}

template <Kind kKind, class Real>
void grad_of_row(const Pair& pair, int64_t row) {
  const Real* factors = static_cast<const Real*>(pair.numbers) + row * pair.numbers_per_row;
  const Row<Real> student(pair.student, row, factors, pair.scale);
  const Row<Real> teacher(pair.teacher, row, factors + 2, pair.scale);
  if (pair.labels[row] < 0) {
    std::memset(student.data, 0, pair.width * std::max(2, 1 << student.dtype));
    return;
  }
  const Real beta = pair.beta, mean = factors[4] * kLog2E;
  const Real weight = kKind == kForward ? factors[5] : factors[5] / kLog2E;
  const auto write = [=](int64_t i, auto zero) {
    const Column<kKind, decltype(zero), Real> c(student, teacher, beta, i);
    const auto grad = kKind == kForward ? c.q - c.p : weighted(c.q, c.log_q - c.log_m - mean);
    student.write(i, grad * weight * c.slope);
  };

  const int64_t body = vector_length(pair, pair.width);
  if constexpr (std::is_same_v<Real, float>) {
    for (int64_t i = 0; i < body; i += kLanes) write(i, Floats{});
  }
  for (int64_t i = body; i < pair.width; ++i) write(i, Real{});
}

// Calls `work(kind, real, row)` on every row, with the first as a compile-time constant and the second for its type.
template <class Work>
void for_each_row(const Pair& pair, Work work) {
  const auto run = [&](auto kind, auto real) {
    const int64_t grain = std::max<int64_t>(1, kGrain / pair.width);
#pragma omp parallel for num_threads(pair.threads) schedule(guided, grain) if (pair.rows > grain)
    for (int64_t row = 0; row < pair.rows; ++row) work(kind, real, row);
  };
  const auto with_real = [&](auto kind) { pair.student.dtype == kFloat64 ? run(kind, 0.0) : run(kind, 0.0f); };
  switch (pair.kind) {
    case kForward: return with_real(std::integral_constant<Kind, kForward>{});
    case kReverse: return with_real(std::integral_constant<Kind, kReverse>{});
    case kJsd: return with_real(std::integral_constant<Kind, kJsd>{});
  }
}

}  // namespace

extern "C" void divergence_sums(const Pair* pair) {
  for_each_row(*pair, [pair](auto kind, auto real, int64_t row) {
    sums_of_row<decltype(kind)::value, decltype(real)>(*pair, row);
  });
}

extern "C" void divergence_grad(const Pair* pair) {
  for_each_row(*pair, [pair](auto kind, auto real, int64_t row) {
    grad_of_row<decltype(kind)::value, decltype(real)>(*pair, row);
  });
}
