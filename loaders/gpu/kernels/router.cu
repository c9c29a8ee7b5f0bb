// An MoE router: its logits, and the choice of each token's experts with their weights.

constexpr int LOGIT_WARPS = 8;

// Mirrors NUMBERS in arguments.py.
struct Numbers {
  void* data;
  Dtype dtype;

  DEVICE float operator[](i64 index) const { return load_number(data, dtype, index); }
};

DEVICE float rounded_to(Dtype dtype, float value) {
  if (dtype == Dtype::FLOAT32) return value;
  return dtype == Dtype::FLOAT16 ? Float16::widen(Float16::narrow(value, 0), 0)
                                 : BFloat16::widen(BFloat16::narrow(value, 0), 0);
}

// Mirrors ROUTER_INPUT in arguments.py. With a `norm`, the router reads RMSNorm(x). If `normed` is set,
// it gets x for the experts to read, in x's dtype, after an RMSNorm whose weights are `experts_norm`.
struct RouterInput {
  Numbers weights, x, bias, norm, experts_norm;
  void* normed;
  float* logits;
  int cols;
  float epsilon;
};

// A thread block computes one expert's logit for one token. The first expert's also writes `normed`.
DEVICE void write_logit(const RouterInput& input) {
  const Numbers x = input.x;
  const int cols = input.cols;
  const i64 row = i64(blockIdx.x) * cols, token = i64(blockIdx.y) * cols;
  float factor = 0, sum = 0;
  if (input.norm.data) {
    for (int col = threadIdx.x; col < cols; col += blockDim.x) factor = fmaf(x[token + col], x[token + col], factor);
    factor = rsqrtf(sum_in_block(factor) / cols + input.epsilon);
  }
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {
    const float value = x[token + col];
    if (input.normed && blockIdx.x == 0) store_number(input.normed, x.dtype, token + col, value * factor * input.experts_norm[col]);
    const float weight = load_weight(input.weights.data, input.weights.dtype, row + col);
    sum = fmaf(weight, input.norm.data ? rounded_to(x.dtype, value * factor * input.norm[col]) : value, sum);
  }
  sum = sum_in_block(sum);
  if (threadIdx.x == 0) input.logits[blockIdx.y * gridDim.x + blockIdx.x] = input.bias.data ? sum + input.bias[blockIdx.x] : sum;
}

extern "C" __global__ __launch_bounds__(LOGIT_WARPS * WARP) void router_logits(const RouterInput input) {
  write_logit(input);
}

// Mirrors CHOICE in arguments.py. `RoutingRule` in core/backend.py explains the rule.
struct Choice {
  Numbers logits, correction, expert_scales;
  float *scores, *weights;  // `scores` may be null.
  i64* ids;
  int experts, chosen, groups, groups_used, is_sigmoid, normalizes;
  float scale, least_sum;
};

// One token's scores. Each is computed anew where it is needed, so any number of experts will do.
struct Scores {
  const Choice& choice;
  i64 first;
  float largest = 0, total = 0;

  DEVICE Scores(const Choice& choice, i64 token) : choice(choice), first(token * choice.experts) {
    if (choice.is_sigmoid) return;
    u64 best = 0;
    for (int expert = threadIdx.x; expert < choice.experts; expert += WARP) best = max(best, rank_key(logit(expert), expert));
    largest = logit(index_of_key(best_in_warp(best)));
    for (int expert = threadIdx.x; expert < choice.experts; expert += WARP) total += __expf(logit(expert) - largest);
    total = sum_in_warp(total);
  }

  DEVICE float logit(int expert) const { return choice.logits[first + expert]; }

  DEVICE float score(int expert) const {
    return choice.is_sigmoid ? 1 / (1 + __expf(-logit(expert))) : __expf(logit(expert) - largest) / total;
  }

  // Scores can round to a tie where logits do not, so logits rank the experts where they can.
  DEVICE float rank(int expert) const {
    if (choice.correction.data) return score(expert) + choice.correction[expert];
    return choice.groups_used < choice.groups ? score(expert) : logit(expert);
  }

  // A bit for each group that may be chosen from. A group's merit is the sum of its two best ranks.
  DEVICE u32 best_groups() const {
    if (choice.groups_used >= choice.groups) return WHOLE_WARP;
    const int size = choice.experts / choice.groups, group = threadIdx.x;
    float best = -__int_as_float(0x7f800000), second = best;
    for (int i = 0; i < size && group < choice.groups; i++) {
      const float next = rank(group * size + i);
      second = fmaxf(second, fminf(best, next));
      best = fmaxf(best, next);
    }
    u64 key = group < choice.groups ? rank_key(best + second, group) : 0;
    bool is_used = false;
    for (int place = 0; place < choice.groups_used; place++) {
      if (best_in_warp(key) == key && key) is_used = true, key = 0;
    }
    return __ballot_sync(WHOLE_WARP, is_used);
  }
};

// A warp takes a token, and its lane i ends up with the i-th best expert.
DEVICE void choose(const Choice& choice, i64 token) {
  const Scores scores(choice, token);
  const u32 groups = scores.best_groups();
  const int lane = threadIdx.x, size = choice.experts / choice.groups;
  if (choice.scores) {
    for (int expert = lane; expert < choice.experts; expert += WARP) choice.scores[scores.first + expert] = scores.score(expert);
  }
  u64 taken = 0;
  int own = 0;
  for (int place = 0; place < choice.chosen; place++) {
    u64 best = 0;
    for (int expert = lane; expert < choice.experts; expert += WARP) {
      const u64 key = groups >> expert / size & 1 ? rank_key(scores.rank(expert), expert) : 0;
      if (place == 0 || key < taken) best = max(best, key);
    }
    taken = best_in_warp(best);
    if (lane == place) own = index_of_key(taken);
  }
  float weight = lane < choice.chosen ? scores.score(own) : 0;
  const float sum = sum_in_warp(weight);
  if (lane >= choice.chosen) return;
  if (choice.normalizes) weight /= sum < choice.least_sum ? choice.least_sum : sum;
  if (choice.expert_scales.data) weight *= choice.expert_scales[own];
  choice.weights[token * choice.chosen + lane] = weight * choice.scale;
  choice.ids[token * choice.chosen + lane] = own;
}

extern "C" __global__ __launch_bounds__(WARP) void choose_experts(const Choice choice) { choose(choice, blockIdx.x); }

// Both of the above in one launch: the last of a token's thread blocks to finish chooses its experts.
// `finished` counts them for each token, from zero and back to zero.
extern "C" __global__ __launch_bounds__(LOGIT_WARPS * WARP, 1) void route_tokens(const RouterInput input, const Choice choice, u32* finished) {
  write_logit(input);
  if (threadIdx.x >= WARP) return;
  u32 earlier = 0;
  if (threadIdx.x == 0) {
    __threadfence();
    earlier = atomicInc(finished + blockIdx.y, gridDim.x - 1);
    __threadfence();
  }
  __syncwarp();
  if (__shfl_sync(WHOLE_WARP, earlier, 0) == gridDim.x - 1) choose(choice, blockIdx.y);
}
