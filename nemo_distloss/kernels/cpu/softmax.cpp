// The softmax kernel for the CPU. interface.py defines what is computed; kernel.py calls this through ctypes.
#include <algorithm>
#include <type_traits>

#include "simd.h"

struct Rows {  // a tensor of [outer, inner, width], with strides in elements
  void* data;
  int64_t outer_stride, inner_stride;
};

struct Problem {
  Rows logits, out;
  const int64_t* labels;
  void* numbers;  // the statistics to write, or the factors to read
  int64_t outer, inner, width, start, valid;
  double scale, softcap;
  int32_t dtype, threads, with_sum, with_entropy, with_argmax;
};

namespace {

enum { kMax, kSumExp, kTarget, kSum, kSumED, kArgmax, kNumStats };
constexpr int kNumFactors = 5;
constexpr float kSumUnit = 0x1p-24f;
constexpr int64_t kBlock = 2048;  // read twice, for its maximum and its sums, while it is in L1
constexpr int64_t kStreamedBytes = 64 << 20;

template <class Element>
Element* row_of(const Rows& rows, const Problem& p, int64_t row) {
  return static_cast<Element*>(rows.data) + row / p.inner * rows.outer_stride + row % p.inner * rows.inner_stride;
}

// Of 16-bit floats, without widening them. As integers, the positive ones are in order and the negative reversed.
template <class M>
float max_of_halves(const uint16_t* x, int64_t body) {
  using Signed = int16_t __attribute__((vector_size(2 * kStep)));
  using Unsigned = uint16_t __attribute__((vector_size(2 * kStep)));
  Signed highest = Signed{} + int16_t{INT16_MIN}, as_signed;
  Unsigned lowest = Unsigned{} + uint16_t{UINT16_MAX}, as_unsigned;
#pragma GCC unroll 4
  for (int64_t i = 0; i < body; i += kStep) {
    std::memcpy(&as_signed, x + i, sizeof as_signed);
    std::memcpy(&as_unsigned, x + i, sizeof as_unsigned);
    highest = as_signed > highest ? as_signed : highest;
    lowest = as_unsigned < lowest ? as_unsigned : lowest;
  }
  int16_t positive = INT16_MIN;
  uint16_t negative = UINT16_MAX;
  for (int i = 0; i < kStep; ++i) {
    positive = std::max<int16_t>(positive, highest[i]);
    negative = std::min<uint16_t>(negative, lowest[i]);
  }
  const uint16_t top = positive >= 0 ? positive : negative;
  return M::get(&top);
}

template <class M>
typename M::Real block_max(const typename M::Element* x, int64_t length) {
  typename M::Real top = -INFINITY;
  const int64_t body = vector_part<M>(length);
  if constexpr (sizeof *x == 2 && kLanes == 8) {
    if (length == body) {
      if (const float found = max_of_halves<M>(x, body); found == found) return found;  // a NaN would hide the rest
    }
  }
  if constexpr (M::kVectorised) {
    Floats top_a = splat(top), top_b = top_a, a, b;
    for (int64_t i = 0; i < body; i += kStep) {
      M::load(x + i, a, b);
      top_a = at_least(top_a, a);
      top_b = at_least(top_b, b);
    }
    top = lane_max(at_least(top_a, top_b));
  }
  for (int64_t i = body; i < length; ++i) top = at_least(top, M::get(x + i));
  return top;
}

template <class M>
float sum_of_exps(const typename M::Element* x, int64_t body, float top, float to_log2) {
  const ShiftedExp2<false> exp2(top, to_log2);
  Floats sum_a{}, sum_b{}, a, b;
#pragma GCC unroll 2
  for (int64_t i = 0; i < body; i += kStep) {
    __builtin_prefetch(x + i + kBlock);
    M::load(x + i, a, b);
    sum_a = exp2.times_plus(a, 1, sum_a);
    sum_b = exp2.times_plus(b, 1, sum_b);
  }
  return lane_sum(sum_a + sum_b) / exp2.times_plus(splat(top), 1, Floats{})[0];  // so the top adds exactly 1
}

template <class M, bool kCap, bool kExtras>
void stats_of_row(const Problem& p, int64_t row) {
  using Real = typename M::Real;
  Real* stats = static_cast<Real*>(p.numbers) + row * kNumStats;
  std::fill_n(stats, kNumStats, 0);
  if (p.labels[row] < 0) return;
  const auto* x = row_of<const typename M::Element>(p.logits, p, row);
  const Real cap = p.softcap, inverse_cap = kCap ? 1 / p.softcap : 0, to_log2 = p.scale * kLog2E;
  const auto capped = [=](auto v) {
    if constexpr (kCap) return cap * tanh_of(v * inverse_cap);
    else return v;
  };

  Real top = -INFINITY, maximum = -INFINITY;  // before and after the cap
  int64_t top_block = 0;
  double sum_exp = 0, sum = 0, sum_et = 0;  // t = d * log2(e)
  for (int64_t begin = 0; begin < p.valid; begin += kBlock) {
    const int64_t length = std::min(kBlock, p.valid - begin), body = vector_part<M>(length);
    const auto* block = x + begin;
    if (const Real block_top = block_max<M>(block, length); block_top > top) top = block_top, top_block = begin;
    if (const Real raised = capped(top); raised > maximum) {
      const double t = (double{maximum} - raised) * to_log2, weight = std::exp2(t);
      sum_et = weight > 0 ? weight * (sum_et + t * sum_exp) : 0;
      sum_exp *= weight;
      maximum = raised;
    }
    const Real shift = maximum == -INFINITY ? 0 : maximum;
    const auto add = [=](auto v, auto& exps, auto& values, auto& products) {
      const auto u = capped(v), t = (u - shift) * to_log2, e = exp2_of(t);
      exps += e;
      if constexpr (kExtras) values += u * kSumUnit, products += e * at_least(t, decltype(t){} - 2000);
    };
    Real exps = 0, values = 0, products = 0;
    if constexpr (M::kVectorised) {
      if (!kCap && !kExtras && ShiftedExp2<false>::serves(shift, to_log2)) {
        exps = sum_of_exps<M>(block, body, shift, to_log2);
      } else {
        Floats exps_a{}, exps_b{}, all_values{}, all_products{}, a, b;
        for (int64_t i = 0; i < body; i += kStep) {
          __builtin_prefetch(block + i + kBlock);
          M::load(block + i, a, b);
          add(a, exps_a, all_values, all_products);
          add(b, exps_b, all_values, all_products);
        }
        exps = lane_sum(exps_a + exps_b);
        if constexpr (kExtras) values = lane_sum(all_values), products = lane_sum(all_products);
      }
    }
    for (int64_t i = body; i < length; ++i) add(M::get(block + i), exps, values, products);
    sum_exp += exps, sum += values, sum_et += products;
  }

  stats[kMax] = maximum;
  stats[kSumExp] = sum_exp;
  if (const int64_t j = p.labels[row] - p.start; 0 <= j && j < p.valid) stats[kTarget] = capped(M::get(x + j));
  if (p.with_sum) stats[kSum] = sum;
  if (p.with_entropy) stats[kSumED] = sum_et / kLog2E;
  if (p.with_argmax) {
    int64_t j = top_block;
    while (j + 1 < p.valid && M::get(x + j) != top) ++j;
    stats[kArgmax] = p.start + j;
  }
}

// A store first reads its line. For a new gradient that no cache could hold, a streaming store saves that read.
template <class M, class Function>
INLINE void map_vectors(const Problem& p, const typename M::Element* x, typename M::Element* out, int64_t body,
                        Function function) {
  Floats first, second;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const bool is_large = p.outer * p.inner * p.width * int64_t{sizeof *out} >= kStreamedBytes;
  if (is_large && out != x && reinterpret_cast<uintptr_t>(out) % sizeof(__m256i) == 0) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < body; i += kStep) {
      __m256i results[sizeof *out / 2];
      __builtin_prefetch(x + i + kBlock);
      M::load(x + i, first, second);
      M::store(reinterpret_cast<typename M::Element*>(results), function(first), function(second));
      auto* target = reinterpret_cast<__m256i*>(out + i);
      for (const __m256i& result : results) _mm256_stream_si256(target++, result);
    }
    return _mm_sfence();
  }
#endif
#pragma GCC unroll 2
  for (int64_t i = 0; i < body; i += kStep) {
    __builtin_prefetch(x + i + kBlock);
    __builtin_prefetch(out + i + kBlock, 1);
    M::load(x + i, first, second);
    M::store(out + i, function(first), function(second));
  }
}

template <class M, bool kCap, bool kEntropy>
void grad_of_row(const Problem& p, int64_t row) {
  using Real = typename M::Real;
  constexpr bool kCoarse = std::is_same_v<M, Memory<BFloat16>>;  // bf16 itself rounds by up to 4e-3
  auto* out = row_of<typename M::Element>(p.out, p, row);
  const int64_t valid = p.labels[row] < 0 ? 0 : p.valid, body = vector_part<M>(valid);
  std::fill(out + valid, out + p.width, 0);
  const auto* x = row_of<const typename M::Element>(p.logits, p, row);
  const Real* factors = static_cast<const Real*>(p.numbers) + row * kNumFactors;
  const Real shift = factors[0] == -INFINITY ? 0 : canonical(factors[0]);
  const Real a = canonical(factors[1]), b = canonical(factors[2]) / kLog2E, c = canonical(factors[3]);
  const Real cap = p.softcap, inverse_cap = kCap ? 1 / p.softcap : 0, to_log2 = p.scale * kLog2E;
  const auto gradient = [=](auto v, Real constant) {
    auto u = v, slope = v;
    if constexpr (kCap) u = tanh_of(v * inverse_cap), slope = 1 - u * u, u *= cap;
    const auto t = (u - shift) * to_log2;
    auto grad = exp2_of<kCoarse>(t);
    if constexpr (kEntropy) grad = grad * (a + b * at_least(t, decltype(t){} - 2000)) + constant;
    else grad = grad * a + constant;
    if constexpr (kCap) grad *= slope;
    return grad;
  };

  const int64_t label = p.labels[row] - p.start;
  const bool here = 0 <= label && label < valid;
  const Real at_label = here ? gradient(M::get(x + label), c + canonical(factors[4])) : 0;  // `out` may be `x`
  if constexpr (M::kVectorised) {
    if (!kCap && !kEntropy && ShiftedExp2<kCoarse>::serves(shift, to_log2)) {
      const ShiftedExp2<kCoarse> exp2(shift, to_log2);
      const float factor = a * std::exp2(-exp2.exponent(shift));
      map_vectors<M>(p, x, out, body, [=](Floats v) { return exp2.times_plus(v, factor, splat(c)); });
    } else {
      map_vectors<M>(p, x, out, body, [=](Floats v) { return gradient(v, c); });
    }
  }
  for (int64_t i = body; i < valid; ++i) M::put(out + i, gradient(M::get(x + i), c));
  if (here) M::put(out + label, at_label);
}

// Calls `work(memory, cap, flag, row)` on every row, with the first three as compile-time constants.
template <class Work>
void for_each_row(const Problem& p, bool flag, Work work) {
  const auto run = [&](auto memory, auto cap, auto constant_flag) {
    const int64_t rows = p.outer * p.inner, grain = std::max<int64_t>(1, kGrain / p.width);
    // Rows that do not count cost little and come in runs, so the threads take rows as they go.
#pragma omp parallel for num_threads(p.threads) schedule(guided, grain) if (rows > grain)
    for (int64_t row = 0; row < rows; ++row) work(memory, cap, constant_flag, row);
  };
  with_memory(p.dtype, [&](auto memory) {
    constexpr std::true_type yes;
    constexpr std::false_type no;
    if (p.softcap != 0) flag ? run(memory, yes, yes) : run(memory, yes, no);
    else flag ? run(memory, no, yes) : run(memory, no, no);
  });
}

}  // namespace

extern "C" void row_stats(const Problem* p) {
  for_each_row(*p, p->with_sum || p->with_entropy, [p](auto memory, auto cap, auto extras, int64_t row) {
    stats_of_row<decltype(memory), decltype(cap)::value, decltype(extras)::value>(*p, row);
  });
}

extern "C" void row_grad(const Problem* p) {
  for_each_row(*p, p->with_entropy, [p](auto memory, auto cap, auto entropy, int64_t row) {
    grad_of_row<decltype(memory), decltype(cap)::value, decltype(entropy)::value>(*p, row);
  });
}
