// An expert's SwiGLU on the CPU, in one pass each way. activation.py defines what is computed.
#include "simd.h"

struct Swiglu {  // every tensor is contiguous
  const void* pre;      // [rows, 2 * width]
  const void* weights;  // [rows]
  void* hidden;         // [rows, width]; in backward it comes holding its gradient
  void* pre_grad;
  void* weights_grad;
  int64_t rows, width;
  int32_t dtype, threads;
};

namespace {

template <class Real, class F>
INLINE F sigmoid_of(F x) {
  const auto negative = x < F{};
  const F e = exp2_of((negative ? x : -x) * Real(kLog2E)), inverse = Real(1) / (Real(1) + e);
  return negative ? e * inverse : inverse;
}

template <class M>
void forward_row(const Swiglu& p, int64_t row) {
  using Real = typename M::Real;
  const int64_t width = p.width, body = vector_part<M>(width);
  const auto *gate = static_cast<const typename M::Element*>(p.pre) + 2 * row * width, *up = gate + width;
  auto* hidden = static_cast<typename M::Element*>(p.hidden) + row * width;
  const Real weight = canonical(static_cast<const Real*>(p.weights)[row]);
  const auto activate = [=](auto g, auto u) { return g * sigmoid_of<Real>(g) * (u * weight); };
  if constexpr (M::kVectorised) {
    for (int64_t i = 0; i < body; i += kStep) {
      Floats g[2], u[2];
      M::load(gate + i, g[0], g[1]);
      M::load(up + i, u[0], u[1]);
      M::store(hidden + i, activate(g[0], u[0]), activate(g[1], u[1]));
    }
  }
  for (int64_t i = body; i < width; ++i) M::put(hidden + i, activate(M::get(gate + i), M::get(up + i)));
}

template <class M>
void backward_row(const Swiglu& p, int64_t row) {
  using Real = typename M::Real;
  const int64_t width = p.width, body = vector_part<M>(width);
  const auto *gate = static_cast<const typename M::Element*>(p.pre) + 2 * row * width, *up = gate + width;
  auto *gate_grad = static_cast<typename M::Element*>(p.pre_grad) + 2 * row * width, *up_grad = gate_grad + width;
  auto* hidden = static_cast<typename M::Element*>(p.hidden) + row * width;
  const Real weight = canonical(static_cast<const Real*>(p.weights)[row]);
  // Turns the gate and the up projection into their gradients, and the gradient of hidden into hidden.
  const auto step = [=](auto& g, auto& u, auto& h, auto& total) {
    const auto sigmoid = sigmoid_of<Real>(g), silu = g * sigmoid, unweighted = silu * u, upstream = h * weight;
    total += h * unweighted;
    g = upstream * u * (sigmoid + silu * (Real(1) - sigmoid));
    u = upstream * silu;
    h = unweighted * weight;
  };
  Real total = 0;
  if constexpr (M::kVectorised) {
    Floats g[2], u[2], h[2], totals{};
    for (int64_t i = 0; i < body; i += kStep) {
      M::load(gate + i, g[0], g[1]);
      M::load(up + i, u[0], u[1]);
      M::load(hidden + i, h[0], h[1]);
      step(g[0], u[0], h[0], totals);
      step(g[1], u[1], h[1], totals);
      M::store(gate_grad + i, g[0], g[1]);
      M::store(up_grad + i, u[0], u[1]);
      M::store(hidden + i, h[0], h[1]);
    }
    total = lane_sum(totals);
  }
  for (int64_t i = body; i < width; ++i) {
    Real g = M::get(gate + i), u = M::get(up + i), h = M::get(hidden + i);
    step(g, u, h, total);
    M::put(gate_grad + i, g);
    M::put(up_grad + i, u);
    M::put(hidden + i, h);
  }
  static_cast<Real*>(p.weights_grad)[row] = total;
}

template <class Work>
void for_each_row(const Swiglu& p, Work work) {
  with_memory(p.dtype, [&](auto memory) {
#pragma omp parallel for num_threads(p.threads) schedule(static) if (p.rows * p.width > kGrain)
    for (int64_t row = 0; row < p.rows; ++row) work(memory, row);
  });
}

}  // namespace

extern "C" void swiglu_forward(const Swiglu* p) {
  for_each_row(*p, [p](auto memory, int64_t row) { forward_row<decltype(memory)>(*p, row); });
}

extern "C" void swiglu_backward(const Swiglu* p) {
  for_each_row(*p, [p](auto memory, int64_t row) { backward_row<decltype(memory)>(*p, row); });
}
