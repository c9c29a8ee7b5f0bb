// The activation functions of gated MLPs, and of the engine's pointwise operators.

#include "numbers.h"

// Mirrors GATES in structs.py.
enum class Gate : i64 { NONE, SILU, GELU, GELU_TANH, SWIGLU_OAI };

// Mirrors ACTIVATIONS in operator_structs.py.
enum class Activation : i64 { NONE, SILU, GELU_TANH, SIGMOID, TANH, SIGMOID_OF_ROOT };

INLINE Real times_sigmoid(Real value, Real of) { return value / (1 + exponential(-of)); }
INLINE Real sigmoid(Real x) { return times_sigmoid(splat(1.f), x); }

INLINE Real signed_root(Real x) {
  for (int lane = 0; lane < LANES; lane++) {
    const float root = __builtin_sqrtf(max(__builtin_fabsf(x[lane]), 1e-6f));
    x[lane] = x[lane] > 0 ? root : x[lane] < 0 ? -root : x[lane];
  }
  return x;
}

INLINE Real activate(Activation kind, Real x) {
  if (kind == Activation::NONE) return x;
  if (kind == Activation::SILU) return times_sigmoid(x, x);
  if (kind == Activation::GELU_TANH) return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x));
  if (kind == Activation::SIGMOID) return sigmoid(x);
  if (kind == Activation::TANH) return 2 * sigmoid(2 * x) - 1;
  return sigmoid(signed_root(x));
}

// The normal distribution's integral, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Real normal_integral(Real x) {
  constexpr float COEFFICIENTS[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Real size = Real(Word(x) & 0x7fffffff) * 0.70710678f, t = 1 / (1 + 0.3275911f * size);
  Real sum{};
  UNROLL for (float coefficient : COEFFICIENTS) sum = (sum + coefficient) * t;
  const Real tail = 0.5f * sum * exponential(-size * size);
  return x < 0 ? tail : 1 - tail;
}

INLINE Real apply_gate(Gate kind, Real gate, Real up) {
  if (kind == Gate::SILU) return activate(Activation::SILU, gate) * up;
  if (kind == Gate::GELU) return gate * normal_integral(gate) * up;
  if (kind == Gate::GELU_TANH) return activate(Activation::GELU_TANH, gate) * up;
  // gpt-oss clamps both halves. In this order of arguments, min and max keep a NaN.
  gate = min(splat(7.f), gate);
  return times_sigmoid(gate, 1.702f * gate) * (max(splat(-7.f), min(splat(7.f), up)) + 1);
}
