// The operators of operators/elementwise.py, which explains them.

#include "batch.h"
#include "gates.h"

// Mirrors Normalize in operator_structs.py.
struct Normalize {
  const Threads* threads;
  i64 tokens;
  View x, out, residual;
  Norm norm;
  double scale;
  // From one head's weights to the next one's, or 0 if they share them.
  i64 weight_stride;
};

EXPORT int normalize(const Normalize& task) {
  const i64 heads = task.out.heads, size = task.out.size;
  const Norm& norm = task.norm;
  task.threads->for_each_row(task.tokens * heads, size, [&](i64 row) {
    const i64 token = row / heads, head = row % heads;
    const float* x = task.x.at(token, head);
    const float* weights = norm.weights + head * task.weight_stride;
    float mean = 0;
    if (norm.bias) {
      Real total{};
      for (i64 i = 0; i < size; i += LANES) total += load_some(x + i, size - i);
      mean = sum_of_lanes(total) / size;
    }
    const float factor = inverse_rms(x, mean, norm.epsilon, size);
    for (i64 i = 0; i < size; i += LANES) {
      const i64 left = size - i;
      Real values = (load_some(x + i, left) - mean) * factor * load_some(weights + i, left);
      if (norm.bias) values += load_some(norm.bias + i, left);
      if (task.residual.data) values += load_some(task.residual.at(token, head) + i, left);
      store_some(task.out.at(token, head) + i, values * float(task.scale), left);
    }
  });
  return true;
}

// Mirrors Pointwise in operator_structs.py.
struct Pointwise {
  const Threads* threads;
  i64 tokens;
  View x, out, factor, residual;
  Activation activation;
  double scale, input_scale;
};

EXPORT int pointwise(const Pointwise& task) {
  // A long row, such as one token's logits, is shared among threads too.
  constexpr i64 PIECE = 4096;
  const i64 heads = task.out.heads, size = task.out.size, pieces = ceil_div(size, PIECE);
  task.threads->for_each_row(task.tokens * heads * pieces, min(size, PIECE), [&](i64 item) {
    const i64 token = item / pieces / heads, head = item / pieces % heads;
    const i64 first = item % pieces * PIECE, end = min(first + PIECE, size);
    const float *x = task.x.at(token, head), *factor = task.factor.at(token, head);
    const float* residual = task.residual.at(token, head);
    float* out = task.out.at(token, head);
    for (i64 i = first; i < end; i += LANES) {
      const auto read = [&](const float* row, const View& view) INLINED {
        return view.size == 1 ? splat(*row) : load_some(row + i, size - i);
      };
      Real values = activate(task.activation, read(x, task.x) * float(task.input_scale)) * float(task.scale);
      if (task.factor.data) values *= read(factor, task.factor);
      if (task.residual.data) values += read(residual, task.residual);
      store_some(out + i, values, size - i);
    }
  });
  return true;
}

// Mirrors Dot in operator_structs.py.
struct Dot {
  const Threads* threads;
  i64 tokens, size;
  const float *x, *vector;
  float* out;
  i64 vector_stride;
};

EXPORT int dot(const Dot& task) {
  task.threads->for_each_row(task.tokens, task.size, [&](i64 token) {
    task.out[token] = dot_product(task.x + token * task.size, task.vector + token * task.vector_stride, task.size);
  });
  return true;
}

// Mirrors ClipLength in operator_structs.py.
struct ClipLength {
  const Threads* threads;
  i64 tokens;
  View x, factors;
  const float* weights;
  double limit, epsilon;
};

EXPORT int clip_length(const ClipLength& task) {
  const i64 heads = task.x.heads;
  const i64 size = task.x.size;
  task.threads->for_each_row(task.tokens * heads, size, [&](i64 row) {
    const i64 token = row / heads, head = row % heads;
    float* x = task.x.at(token, head);
    for (i64 i = 0; task.weights && i < size; i += LANES) {
      store_some(x + i, load_some(x + i, size - i) * load_some(task.weights + head * size + i, size - i), size - i);
    }
    const float length = __builtin_sqrtf(dot_product(x, x, size));
    float factor = min(float(task.limit) / (length + float(task.epsilon)), 1.f);
    if (task.factors.data) factor *= *task.factors.at(token);
    for (i64 i = 0; i < size; i += LANES) store_some(x + i, load_some(x + i, size - i) * factor, size - i);
  });
  return true;
}

// Mirrors MixResiduals in operator_structs.py.
struct MixResiduals {
  const Threads* threads;
  i64 tokens;
  View states, out;
  const float* queries;
  double epsilon;
};

// The softmax is online, so any number of states will do.
EXPORT int mix_residuals(const MixResiduals& task) {
  const i64 queries = task.out.heads;
  const i64 size = task.out.size;
  task.threads->for_each_row(task.tokens * queries, task.states.heads * size, [&](i64 row) {
    const i64 token = row / queries, query = row % queries;
    float* out = task.out.at(token, query);
    float largest = -__FLT_MAX__;
    float total = 0;
    for (i64 index = 0; index < task.states.heads; index++) {
      const float* state = task.states.at(token, index);
      const float inverse = inverse_rms(state, 0, task.epsilon, size);
      const float score = dot_product(state, task.queries + query * size, size) * inverse / __builtin_sqrtf(size);
      const float common = max(score, largest);
      const float earlier = total * exponential(splat(largest - common))[0];
      const float weight = exponential(splat(score - common))[0];
      largest = common;
      total = earlier + weight;
      const Real kept = splat(earlier / total);
      const Real share = splat(weight / total * inverse);
      for (i64 i = 0; i < size; i += LANES) {
        const Real so_far = index ? load_some(out + i, size - i) * kept : Real{};
        store_some(out + i, multiply_add(load_some(state + i, size - i), share, so_far), size - i);
      }
    }
  });
  return true;
}

// Mirrors KeepRows in operator_structs.py.
struct KeepRows {
  float* x;
  i64 size;
  const i64* ids;
  i64 count;
};

// The ids ascend, so no row is overwritten before it has been moved.
EXPORT int keep_rows(const KeepRows& task) {
  for (i64 row = 0; row < task.count; row++) {
    __builtin_memmove(task.x + row * task.size, task.x + task.ids[row] * task.size, task.size * sizeof(float));
  }
  return true;
}
