// The operators of operators/recurrent.py, which explains them.

#include "batch.h"
#include "gates.h"

// Mirrors Conv in operator_structs.py.
struct Conv {
  const Threads* threads;
  Batch batch;
  i64 offset;
  View x, out;
  const float* weights;
  i64 taps;
  Activation activation;
  double scale;
  View dynamic;
};

// One sequence's tokens, from `first` to `end`, in the channels from `low` to `high`. With
// dynamic weights, those are the channels of `head`.
INLINE void convolve(const Conv& task, i64 first, i64 end, i64 low, i64 high, i64 head) {
  const i64 channels = task.x.size;
  const i64 kept = task.taps - 1;
  float* state = task.batch.tokens[first].states + task.offset;
  // The inputs before this step's are the state's rows.
  const auto input = [&](i64 token) INLINED {
    return token < first ? state + (token - first + kept) * channels : task.x.at(token);
  };
  for (i64 token = first; token < end; token++) {
    for (i64 i = low; i < high; i += LANES) {
      Real total{};
      for (i64 tap = 0; tap < task.taps; tap++) {
        Real weights = load_some(task.weights + tap * channels + i, high - i);
        if (task.dynamic.data) weights += task.dynamic.at(token, head)[kept - tap];
        total = multiply_add(weights, load_some(input(token - kept + tap) + i, high - i), total);
      }
      store_some(task.out.at(token) + i, activate(task.activation, total * float(task.scale)), high - i);
    }
  }
  for (i64 row = 0; row < kept; row++) {
    __builtin_memcpy(state + row * channels + low, input(end - kept + row) + low, (high - low) * sizeof(float));
  }
}

EXPORT int conv(const Conv& task) {
  constexpr i64 CHANNELS_AT_ONCE = 512;
  const Batch& batch = task.batch;
  const i64 channels = task.x.size;
  const i64 at_once = task.dynamic.data ? channels / task.dynamic.heads : CHANNELS_AT_ONCE;
  task.threads->for_each_row(ceil_div(channels, at_once), batch.size * at_once * task.taps, [&](i64 piece) {
    const i64 low = piece * at_once, high = min(low + at_once, channels);
    for (i64 first = 0, end; first < batch.size; first = end) {
      end = batch.end_of_sequence(first);
      convolve(task, first, end, low, high, piece);
    }
  });
  return true;
}

// Mirrors DeltaRule in operator_structs.py.
struct DeltaRule {
  const Threads* threads;
  Batch batch;
  i64 offset;
  View queries, keys, values, beta, alpha, out;
  const float *a, *dt_bias;
  const i64* key_heads;
  double epsilon;
};

// A head's state is [slice][row of the key][COLUMNS], for slices of the value. Columns are
// independent, so a slice stays in the L1 cache while it takes in a run of tokens.
class DeltaHead {
  // STATE_COLUMNS in operators/recurrent.py.
  static constexpr int COLUMNS = 32;
  static constexpr int VECTORS = COLUMNS / LANES;
  static constexpr int TOKENS_AT_ONCE = 32;

  // What all slices need to know of a token. Queries and keys stay as they are, and their factors
  // to unit length are applied to the results.
  struct Factors {
    float decay, share, query, key, overlap;
  };

  const DeltaRule& task;
  const i64 head;
  const i64 key_head = task.key_heads[head];
  const i64 size = task.values.size;

  Factors factors_of(i64 token) const {
    const float *query = task.queries.at(token, key_head), *key = task.keys.at(token, key_head);
    const float rate = task.alpha.at(token)[head] + task.dt_bias[head];
    const float softplus = rate > 20 ? rate : __builtin_log1pf(exponential(splat(rate))[0]);
    const float epsilon = task.epsilon;
    Factors factors;
    factors.decay = exponential(splat(task.a[head] * softplus))[0];
    factors.share = sigmoid(splat(task.beta.at(token)[head]))[0];
    factors.query = 1 / __builtin_sqrtf((dot_product(query, query, size) + epsilon) * size);
    factors.key = 1 / __builtin_sqrtf(dot_product(key, key, size) + epsilon);
    factors.overlap = dot_product(query, key, size);
    return factors;
  }

  using Row = Real[VECTORS];

  // The products of a slice with one token's key and query.
  struct Products {
    const float *key, *query;
    Row with_key = {}, with_query = {};

    INLINE void add(i64 row, int v, Real state) {
      with_key[v] = multiply_add(state, splat(key[row]), with_key[v]);
      with_query[v] = multiply_add(state, splat(query[row]), with_query[v]);
    }
  };

  INLINE Products no_products(i64 token) const {
    return {task.keys.at(token, key_head), task.queries.at(token, key_head)};
  }

  // Writes a token's result, and gives the changes that its key is to be multiplied by.
  INLINE void answer(i64 token, i64 column, const Factors& factors, const Products& products, Row& changes) const {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const i64 at = column + v * LANES;
      const Real value = load_some(task.values.at(token, head) + at, size - at);
      changes[v] = (value - products.with_key[v] * (factors.decay * factors.key)) * (factors.share * factors.key);
      // The new state's value for the query follows from the old one's.
      const Real result = products.with_query[v] * factors.decay + changes[v] * factors.overlap;
      store_some(task.out.at(token, head) + at, result * factors.query, size - at);
    }
  }

  // Each pass over the slice updates it for one token, and multiplies it by the next one's key and query.
  INLINE void take_in(float* __restrict slice, i64 column, i64 first, int count, const Factors* factors) const {
    const auto for_slice = [&](const auto& body) INLINED {
      _Pragma("GCC unroll 2") for (i64 row = 0; row < size; row++) {
        UNROLL for (int v = 0; v < VECTORS; v++) body(row, v, slice + row * COLUMNS + v * LANES);
      }
    };
    Products products = no_products(first);
    for_slice([&](i64 row, int v, const float* state) INLINED {
      if (v * LANES % 16 == 0) prefetch_near(state + size * COLUMNS / 2);
      products.add(row, v, load<Real>(state));
    });
    for (int t = 0; t < count; t++) {
      Row changes;
      answer(first + t, column, factors[t], products, changes);
      const float* key = products.key;
      const Real decay = splat(factors[t].decay);
      const auto update = [&](i64 row, int v, float* state) INLINED {
        const Real updated = multiply_add(changes[v], splat(key[row]), load<Real>(state) * decay);
        store(state, updated);
        return updated;
      };
      if (t + 1 < count) {
        products = no_products(first + t + 1);
        for_slice([&](i64 row, int v, float* state) INLINED { products.add(row, v, update(row, v, state)); });
      } else {
        for_slice([&](i64 row, int v, float* state) INLINED {
          if (v * LANES % 16 == 0) prefetch_near(state + size * COLUMNS);
          update(row, v, state);
        });
      }
    }
  }

 public:
  DeltaHead(const DeltaRule& task, i64 head) : task(task), head(head) {}

  // One sequence's tokens, from `first` to `end`.
  void run(i64 first, i64 end) const {
    float* state = task.batch.tokens[first].states + task.offset + head * size * round_up(size, COLUMNS);
    for (; first < end; first += TOKENS_AT_ONCE) {
      const int count = min<i64>(end - first, TOKENS_AT_ONCE);
      Factors factors[TOKENS_AT_ONCE];
      for (int t = 0; t < count; t++) factors[t] = factors_of(first + t);
      for (i64 column = 0; column < size; column += COLUMNS) {
        take_in(state + column * size, column, first, count, factors);
      }
    }
  }
};

EXPORT int delta_rule(const DeltaRule& task) {
  task.threads->for_each(task.values.heads, [&](i64 head) {
    for (i64 first = 0, end; first < task.batch.size; first = end) {
      end = task.batch.end_of_sequence(first);
      DeltaHead(task, head).run(first, end);
    }
  });
  return true;
}
