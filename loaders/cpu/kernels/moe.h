// The operators of operators/moe.py, which explains them.

#include "gates.h"
#include "threads.h"

// Mirrors Route in operator_structs.py.
struct Route {
  const Threads* threads;
  i64 tokens, experts;
  float* logits;
  const float* correction;
  i64 chosen, is_sigmoid, normalizes;
  double scale, least_sum;
  i64 groups, groups_used;
  // Room for a number for each token's groups.
  float* merits;
  i64* ids;
  float* weights;
};

INLINE void turn_into_scores(float* logits, i64 count, bool is_sigmoid) {
  float largest = -INFINITE;
  for (i64 i = 0; i < count; i++) largest = max(logits[i], largest);
  for (i64 i = 0; i < count; i += LANES) {
    const Real values = load_some(logits + i, count - i);
    store_some(logits + i, is_sigmoid ? sigmoid(values) : exponential(values - largest), count - i);
  }
  if (is_sigmoid) return;
  float total = 0;
  for (i64 i = 0; i < count; i++) total += logits[i];
  for (i64 i = 0; i < count; i++) logits[i] /= total;
}

INLINE void route_token(const Route& task, i64 token) {
  float* scores = task.logits + token * task.experts;
  turn_into_scores(scores, task.experts, task.is_sigmoid);
  const auto rank = [&](i64 expert) {
    const float value = task.correction ? scores[expert] + task.correction[expert] : scores[expert];
    return value == value ? value : INFINITE;
  };

  const i64 group_size = task.experts / task.groups;
  float* merits = task.merits + token * task.groups;
  for (i64 group = 0; task.groups > 1 && group < task.groups; group++) {
    float best = -INFINITE, second = -INFINITE;
    for (i64 expert = group * group_size; expert < (group + 1) * group_size; expert++) {
      second = max(second, min(best, rank(expert)));
      best = max(best, rank(expert));
    }
    merits[group] = best + second;
  }

  // An insertion sort of the best so far, from the groups that fewer than `groups_used` outrank.
  i64* ids = task.ids + token * task.chosen;
  i64 seen = 0;
  for (i64 group = 0; group < task.groups; group++) {
    i64 better = 0;
    for (i64 other = 0; other < task.groups; other++) {
      better += merits[other] > merits[group] || (merits[other] == merits[group] && other < group);
    }
    if (better >= task.groups_used) continue;
    for (i64 expert = group * group_size; expert < (group + 1) * group_size; expert++) {
      i64 place = min(seen++, task.chosen);
      for (; place && rank(expert) > rank(ids[place - 1]); place--) {
        if (place < task.chosen) ids[place] = ids[place - 1];
      }
      if (place < task.chosen) ids[place] = expert;
    }
  }

  float total = 0;
  for (i64 i = 0; i < task.chosen; i++) total += scores[ids[i]];
  const float divisor = task.normalizes ? max(float(task.least_sum), total) : 1;
  for (i64 i = 0; i < task.chosen; i++) {
    task.weights[token * task.chosen + i] = scores[ids[i]] / divisor * float(task.scale);
  }
}

EXPORT int route(const Route& task) {
  task.threads->for_each_row(task.tokens, task.experts * task.chosen, [&](i64 token) { route_token(task, token); });
  return true;
}

// Mirrors SumExperts in operator_structs.py.
struct SumExperts {
  const Threads* threads;
  i64 tokens, chosen, width;
  const float *terms, *gates, *residual;
  double scale;
  float* out;
};

EXPORT int sum_experts(const SumExperts& task) {
  const i64 width = task.width;
  task.threads->for_each_row(task.tokens, task.chosen * width, [&](i64 token) {
    for (i64 col = 0; col < width; col += LANES) {
      Real total{};
      for (i64 i = 0; i < task.chosen; i++) {
        const i64 at = (token * task.chosen + i) * width + col;
        const Real term = load_some(task.terms + at, width - col);
        total += task.gates ? times_sigmoid(term, load_some(task.gates + at, width - col)) : term;
      }
      total *= float(task.scale);
      if (task.residual) total += load_some(task.residual + token * width + col, width - col);
      store_some(task.out + token * width + col, total, width - col);
    }
  });
  return true;
}
