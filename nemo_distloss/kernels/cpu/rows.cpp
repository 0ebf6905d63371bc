// Moves rows between tokens and a tile of an expert's work, on the CPU. rows.py defines what is computed.
#include <omp.h>

#include "simd.h"

struct Rows {  // every tensor is contiguous
  void* tokens;          // [any, width]
  const int64_t* index;  // [rows], into tokens
  void* tile;            // [rows, width]
  bool* started;         // [any], for add_rows
  int64_t rows, width;
  int32_t dtype, threads;
};

namespace {

// Each token's row starts where the processor cannot foresee it, so it is asked for a few rows early.
constexpr int64_t kAhead = 4;
constexpr int64_t kLine = 64;
constexpr int64_t kMostAskedFor = 2048;  // bytes; the processor follows a longer row by itself

template <class Element>
INLINE void prefetch_row(const Element* row, int64_t width) {
  const int64_t bytes = width * int64_t{sizeof(Element)};
  for (int64_t at = 0; at < bytes && at < kMostAskedFor; at += kLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + at, 0, 2);
  }
}

template <class M>
void take(const Rows& p) {
  const auto* tokens = static_cast<const typename M::Element*>(p.tokens);
  auto* tile = static_cast<typename M::Element*>(p.tile);
#pragma omp parallel for num_threads(p.threads) schedule(static) if (p.rows * p.width > kGrain)
  for (int64_t row = 0; row < p.rows; ++row) {
    if (row + kAhead < p.rows) prefetch_row(tokens + p.index[row + kAhead] * p.width, p.width);
    std::memcpy(tile + row * p.width, tokens + p.index[row] * p.width, p.width * sizeof *tile);
  }
}

template <class Format>
INLINE void add_row(Memory<Format>, float* total, const uint16_t* row, int64_t width, bool started) {
  if (!started) std::memset(total, 0, width * sizeof *total);
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    const Floats sum = load_in_order(Memory<float>{}, total + i) + load_in_order(Memory<Format>{}, row + i);
    store_in_order(Memory<float>{}, total + i, sum);
  }
  for (; i < width; ++i) total[i] += Memory<Format>::get(row + i);
}

template <class Real>
INLINE void add_row(Memory<Real>, Real* __restrict total, const Real* __restrict row, int64_t width, bool started) {
  if (!started) return void(std::memcpy(total, row, width * sizeof *row));
  for (int64_t i = 0; i < width; ++i) total[i] += row[i];
}

// A token belongs to one thread, which adds its rows in their order. So does a cache line of `started`.
template <class M>
void add(const Rows& p) {
  auto* tokens = static_cast<typename M::Real*>(p.tokens);
  const auto* tile = static_cast<const typename M::Element*>(p.tile);
#pragma omp parallel num_threads(p.threads) if (p.rows * p.width > kGrain)
  {
    const int64_t threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const auto is_ours = [&](int64_t row) { return row < p.rows && p.index[row] / kLine % threads == thread; };
    for (int64_t row = 0; row < p.rows; ++row) {
      const int64_t later = row + kAhead * threads;
      if (is_ours(later)) prefetch_row(tokens + p.index[later] * p.width, p.width);
      if (!is_ours(row)) continue;
      const int64_t token = p.index[row];
      add_row(M{}, tokens + token * p.width, tile + row * p.width, p.width, p.started[token]);
      p.started[token] = true;
    }
  }
}

}  // namespace

extern "C" void take_rows(const Rows* p) {
  with_memory(p->dtype, [p](auto memory) { take<decltype(memory)>(*p); });
}

extern "C" void add_rows(const Rows* p) {
  with_memory(p->dtype, [p](auto memory) { add<decltype(memory)>(*p); });
}
