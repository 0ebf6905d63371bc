// The kernels of a support, for the CPU. interface.py defines what is computed. Every tensor is contiguous.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "simd.h"

struct Dots {
  const void *hidden, *weight;
  const int64_t* columns;  // [rows, count]
  void* dots;
  int64_t rows, count, width;
  int32_t dtype, threads;
};

struct Sums {
  void* out;
  const void *source, *scales;
  const int64_t *index, *offsets;
  int64_t rows, width;
  int32_t dtype, out_dtype, threads, add;
};

namespace {

constexpr int64_t kRowsAtOnce = 64;  // that a thread takes; the work is uneven

// The row that follows starts where the processor cannot foresee it, so each loop also asks for that one.
template <class M>
typename M::Real dot(const typename M::Element* x, const typename M::Element* y, const typename M::Element* next,
                     int64_t width) {
  typename M::Real total = 0;
  const int64_t body = vector_part<M>(width);
  if constexpr (M::kVectorised) {
    Floats sum_a{}, sum_b{}, x_a, x_b, y_a, y_b;
    for (int64_t i = 0; i < body; i += kStep) {
      __builtin_prefetch(next + i);
      M::load(x + i, x_a, x_b);
      M::load(y + i, y_a, y_b);
      sum_a += x_a * y_a;
      sum_b += x_b * y_b;
    }
    total = lane_sum(sum_a + sum_b);
  }
  for (int64_t i = body; i < width; ++i) total += M::get(x + i) * M::get(y + i);
  return total;
}

template <class M>
void dots(const Dots& p) {
  const auto* hidden = static_cast<const typename M::Element*>(p.hidden);
  const auto* weight = static_cast<const typename M::Element*>(p.weight);
  const int64_t entries = p.rows * p.count;
#pragma omp parallel for num_threads(p.threads) schedule(dynamic, kRowsAtOnce) if (entries * p.width > kGrain)
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t j = row * p.count; j < (row + 1) * p.count; ++j) {
      const int64_t column = p.columns[j], next = std::max<int64_t>(0, p.columns[std::min(j + 2, entries - 1)]);
      static_cast<typename M::Real*>(p.dots)[j] =
          column < 0 ? 0 : dot<M>(hidden + row * p.width, weight + column * p.width, weight + next * p.width, p.width);
    }
  }
}

template <class M, class Real>
INLINE void add_scaled(Real* total, Real scale, const typename M::Element* row, const typename M::Element* next,
                       int64_t width) {
  int64_t i = 0;
  if constexpr (M::kVectorised) {
    for (; i + kLanes <= width; i += kLanes) {
      __builtin_prefetch(next + i);
      const Floats sum = load_in_order(Memory<float>{}, total + i) + scale * load_in_order(M{}, row + i);
      store_in_order(Memory<float>{}, total + i, sum);
    }
  }
  for (; i < width; ++i) total[i] += scale * M::get(row + i);
}

template <class Out, class Real>
INLINE void write_row(typename Out::Element* out, const Real* total, int64_t width, bool add) {
  int64_t i = 0;
  if constexpr (Out::kVectorised && std::is_same_v<Real, float>) {
    for (; i + kLanes <= width; i += kLanes) {
      Floats sum = load_in_order(Memory<float>{}, total + i);
      if (add) sum += load_in_order(Out{}, out + i);
      store_in_order(Out{}, out + i, sum == sum ? sum : splat(NAN));
    }
  }
  for (; i < width; ++i) Out::put(out + i, canonical(add ? total[i] + Out::get(out + i) : total[i]));
}

template <class M, class Out>
void sums(const Sums& p) {
  using Real = typename M::Real;
  const auto* source = static_cast<const typename M::Element*>(p.source);
  const auto* scales = static_cast<const Real*>(p.scales);
  const int64_t end = p.offsets[p.rows];
#pragma omp parallel num_threads(p.threads) if ((p.rows + end) * p.width > kGrain)
  {
    std::vector<Real> total(p.width);
#pragma omp for schedule(dynamic, kRowsAtOnce)
    for (int64_t row = 0; row < p.rows; ++row) {
      if (p.add && p.offsets[row] == p.offsets[row + 1]) continue;
      std::fill(total.begin(), total.end(), 0);
      for (int64_t j = p.offsets[row]; j < p.offsets[row + 1]; ++j) {
        if (scales[j] == 0) continue;
        const int64_t later = std::min(j + 2, end - 1), next = p.index[scales[later] == 0 ? j : later];
        add_scaled<M>(total.data(), scales[j], source + p.index[j] * p.width, source + next * p.width, p.width);
      }
      write_row<Out>(static_cast<typename Out::Element*>(p.out) + row * p.width, total.data(), p.width, p.add);
    }
  }
}

}  // namespace

extern "C" void gathered_dots(const Dots* p) {
  with_memory(p->dtype, [p](auto memory) { dots<decltype(memory)>(*p); });
}

extern "C" void gathered_sums(const Sums* p) {
  with_memory(p->dtype, [p](auto memory) {
    with_memory(p->out_dtype, [p](auto out) { sums<decltype(memory), decltype(out)>(*p); });
  });
}
