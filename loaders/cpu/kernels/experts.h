// What comes before and after the experts' matmuls in an MoE layer.

#include "numbers.h"
#include "threads.h"

// Mirrors Choice in structs.py.
struct Choice {
  const Threads* threads;
  const float* logits;
  i64 tokens, experts, chosen;
  // Whether the softmax is over the chosen experts, and not over all.
  i64 normalizes;
  i64* ids;
  float* weights;
};

// Each token's best experts, and their weights. Ties go to the lowest id.
EXPORT int choose_experts(const Choice& choice) {
  const i64 pieces = choice.threads->pieces_for(choice.tokens, choice.tokens * choice.experts * choice.chosen);
  choice.threads->for_each(pieces, [&](i64 piece) {
    for (i64 token = choice.tokens * piece / pieces; token < choice.tokens * (piece + 1) / pieces; token++) {
      const float* logits = choice.logits + token * choice.experts;
      i64* ids = choice.ids + token * choice.chosen;
      float* weights = choice.weights + token * choice.chosen;
      // NaN outranks every number, so that it reaches the weights.
      const auto outranks = [&](i64 a, i64 b) { return logits[a] > logits[b] || logits[a] != logits[a]; };
      for (i64 expert = 0; expert < choice.experts; expert++) {
        i64 place = min(expert, choice.chosen);
        for (; place && outranks(expert, ids[place - 1]); place--) {
          if (place < choice.chosen) ids[place] = ids[place - 1];
        }
        if (place < choice.chosen) ids[place] = expert;
      }
      const auto score = [&](i64 expert) { return exponential(splat(logits[expert] - logits[ids[0]]))[0]; };
      float total = 0;
      for (i64 i = 0; i < (choice.normalizes ? choice.chosen : choice.experts); i++) {
        total += score(choice.normalizes ? ids[i] : i);
      }
      for (i64 i = 0; i < choice.chosen; i++) weights[i] = score(ids[i]) / total;
    }
  });
  return true;
}

// Mirrors ExpertSum in structs.py.
struct ExpertSum {
  const Threads* threads;
  const float* terms;
  i64 tokens, chosen, width;
  double scale;
  float* hidden;
};

// Adds the outputs of each token's experts, times `scale`, to its hidden state.
EXPORT int add_experts(const ExpertSum& sum) {
  const i64 width = sum.width, pieces = sum.threads->pieces_for(sum.tokens, sum.tokens * sum.chosen * width);
  sum.threads->for_each(pieces, [&](i64 piece) {
    for (i64 token = sum.tokens * piece / pieces; token < sum.tokens * (piece + 1) / pieces; token++) {
      for (i64 col = 0; col < width; col += LANES) {
        Real total{};
        for (i64 i = 0; i < sum.chosen; i++) {
          total += load_some(sum.terms + (token * sum.chosen + i) * width + col, width - col);
        }
        float* hidden = sum.hidden + token * width + col;
        store_some(hidden, load_some(hidden, width - col) + total * float(sum.scale), width - col);
      }
    }
  });
  return true;
}
