// A whole matmul, for any types: RMSNorm, the products of fused matrices or of chosen experts, and
// then bias, gate and residual. Threads split rows and tokens, never columns, so a result does not
// depend on their number.

#include "array.h"
#include "gates.h"
#include "kernel.h"
#include "threads.h"

// Mirrors CpuMatrix in structs.py.
struct CpuMatrix {
  const Kernel* kernel;
  const u8* bytes;
  i64 expert_bytes, rows;
  const float* scales;
};

// Mirrors MatmulArguments in structs.py, which explains the fields.
struct MatmulArguments {
  const Threads* threads;
  const CpuMatrix* matrices;
  i64 matrix_count, rows, cols;
  const float* x;
  i64 inputs;
  float* out;
  i64 outputs;
  const float *norm, *bias, *residual;
  double epsilon, scale;
  Gate gate;
  const i64* ids;
  i64 first_expert, experts;
  const float* factors;
};

class Multiplication {
  // The weights are decoded once for so many tokens. Their activations stay in the L2 cache, which
  // is larger where there is AVX-512, while a thread goes through the rows.
  static constexpr int BATCH_TOKENS = LANES == 16 ? MOST_TOKENS : 8 * TOKEN_MULTIPLE;
  // A thread multiplies this many rows at a time by that many tokens, and more by fewer.
  static constexpr int MOST_ROWS = (LANES == 16 ? 6 : 8) * TILE_ROWS;
  // With room for tile rows that reach past the wanted rows at both ends.
  static constexpr int STRIDE = MOST_ROWS + 3 * TILE_ROWS;
  using Sums = float[BATCH_TOKENS * STRIDE];

  // Outputs of one expert: `count` of those in `order`, from `first` on.
  struct Batch {
    i64 expert, first, count;

    // How many times MOST_ROWS rows the sums have room for. An odd number keeps the tokens' sums in
    // different cache sets.
    int room() const { return (BATCH_TOKENS / round_up(count, TOKEN_MULTIPLE) - 1) | 1; }
    int stride() const { return room() * STRIDE; }
  };

  // Where in each input's prepared bytes a matrix finds its own form of it.
  struct Form {
    const Method* method;
    i64 offset;
    bool is_borrowed;
  };

  const MatmulArguments& product;
  const i64 width = product.gate == Gate::NONE ? product.rows : product.rows / 2;
  Array<i64> order, starts;
  Array<Batch> batches;
  Array<Form> forms;
  Array<u8> prepared;
  Array<float> normed;
  i64 batch_count = 0, used_experts = 0, prepared_stride = 0;

  // Experts that another rank holds all count as the one after the last.
  i64 expert_of(i64 output) const {
    const i64 expert = product.ids ? product.ids[output] - product.first_expert : 0;
    return 0 <= expert && expert < product.experts ? expert : product.experts;
  }

  bool sort_by_expert() {
    const i64 experts = product.experts, outputs = product.outputs;
    if (!(order.allocate(outputs) && starts.allocate(experts + 1) &&
          batches.allocate(min(experts, outputs) + outputs / BATCH_TOKENS))) {
      return false;
    }
    for (i64 expert = 0; expert <= experts; expert++) starts[expert] = 0;
    for (i64 output = 0; output < outputs; output++) starts[expert_of(output)]++;
    for (i64 expert = 1; expert <= experts; expert++) starts[expert] += starts[expert - 1];
    for (i64 output = outputs; output--;) order[--starts[expert_of(output)]] = output;
    for (i64 expert = 0; expert < experts; expert++) {
      const i64 end = starts[expert + 1], count = end - starts[expert];
      if (count == 0) continue;
      const i64 each = round_up(ceil_div(count, ceil_div(count, BATCH_TOKENS)), TOKEN_MULTIPLE);
      for (i64 first = starts[expert]; first < end; first += each) {
        batches[batch_count++] = {expert, first, min(each, end - first)};
      }
      used_experts++;
    }
    return true;
  }

  bool choose_methods() {
    if (!forms.allocate(product.matrix_count)) return false;
    for (i64 index = 0; index < product.matrix_count; index++) {
      const Kernel& kernel = *product.matrices[index].kernel;
      const bool is_few = starts[product.experts] <= kernel.few_tokens * used_experts;
      Form& form = forms[index] = {is_few ? &kernel.few : &kernel.many, prepared_stride, false};
      for (i64 earlier = 0; earlier < index; earlier++) {
        if (forms[earlier].method == form.method) form = {form.method, forms[earlier].offset, true};
      }
      if (!form.is_borrowed) prepared_stride += round_up(form.method->prepared_bytes(product.cols), 64);
    }
    // With an odd number of cache lines between tokens, they do not compete for the same cache sets.
    prepared_stride |= 64;
    return true;
  }

  bool prepare_inputs() {
    const i64 inputs = product.inputs, cols = product.cols;
    const i64 pieces = product.threads->pieces_for(inputs, inputs * cols);
    if (!(prepared.allocate(inputs * prepared_stride) && normed.allocate(product.norm ? pieces * cols : 0))) {
      return false;
    }
    product.threads->for_each(pieces, [&](i64 piece) {
      for (i64 input = inputs * piece / pieces; input < inputs * (piece + 1) / pieces; input++) {
        const float* x = product.x + input * cols;
        if (product.norm) {
          rms_norm(x, product.norm, product.epsilon, cols, &normed[piece * cols]);
          x = &normed[piece * cols];
        }
        for (i64 index = 0; index < product.matrix_count; index++) {
          const Form& form = forms[index];
          if (!form.is_borrowed) form.method->prepare(x, cols, &prepared[input * prepared_stride + form.offset]);
        }
      }
    });
    return true;
  }

  // The sums of some of the fused matrices' rows. Gives the place of the first, since a kernel
  // starts where a tile row does.
  NO_INLINE const float* multiply_rows(const Batch& batch, i64 first, i64 count, Sums& sums) const {
    const i64 outputs_per_input = product.outputs / product.inputs;
    const int stride = batch.stride();
    i64 skipped = -1;
    for (i64 index = 0, base = 0; index < product.matrix_count; base += product.matrices[index++].rows) {
      const CpuMatrix& matrix = product.matrices[index];
      const i64 start = max(first - base, 0ll), end = min(first + count - base, matrix.rows);
      if (start >= end) continue;
      if (skipped < 0) skipped = start % TILE_ROWS;
      const u8* inputs[BATCH_TOKENS];
      for (int t = 0; t < batch.count; t++) {
        inputs[t] = &prepared[order[batch.first + t] / outputs_per_input * prepared_stride + forms[index].offset];
      }
      const i64 tile_row = start / TILE_ROWS;
      const TileRows rows{matrix.bytes + batch.expert * matrix.expert_bytes, matrix.rows, product.cols,
                          tile_row, ceil_div(end, TILE_ROWS) - tile_row};
      float* to = sums + skipped + base + tile_row * TILE_ROWS - first;
      forms[index].method->multiply(rows, inputs, batch.count, to, stride);
      for (int t = 0; matrix.scales && t < batch.count; t++) {
        for (i64 row = start; row < end; row++) to[t * stride + row - tile_row * TILE_ROWS] *= matrix.scales[batch.expert];
      }
    }
    return sums + skipped;
  }

  // A token's results and residual are far from the last one's, and seldom in this core's cache.
  INLINE void prefetch_output(const Batch& batch, int t, i64 first, i64 count) const {
    if (t >= batch.count) return;
    const i64 start = order[batch.first + t] * width + first;
    for (i64 row = 0; row < count; row += 64 / sizeof(float)) {
      prefetch_near(product.out + start + row);
      if (product.residual) prefetch_near(product.residual + start + row);
    }
  }

  void finish_rows(const Batch& batch, i64 first, i64 count) const {
    constexpr int TOKENS_AHEAD = 4;
    for (int t = 0; t < TOKENS_AHEAD; t++) prefetch_output(batch, t, first, count);
    // The compiler would read these again after each store.
    const Gate gate = product.gate;
    const float* residual = product.residual;
    float* out = product.out;
    const int stride = batch.stride();
    alignas(64) Sums sums[2];
    const float* own = multiply_rows(batch, first, count, sums[0]);
    const float* up = gate != Gate::NONE ? multiply_rows(batch, width + first, count, sums[1]) : nullptr;
    const float* bias = product.bias ? product.bias + batch.expert * product.rows + first : nullptr;
    for (int t = 0; t < batch.count; t++) {
      prefetch_output(batch, t + TOKENS_AHEAD, first, count);
      const i64 output = order[batch.first + t], start = output * width + first;
      const float factor = product.factors ? product.factors[output] : product.scale;
      for_vectors(count, [&](i64 row, i64 left) INLINED {
        const auto with_bias = [&](const float* from, i64 half) INLINED {
          const Real values = load<Real>(from + t * stride + row);
          return bias ? values + load_some(bias + half + row, left) : values;
        };
        Real values = with_bias(own, 0);
        if (gate != Gate::NONE) values = apply_gate(gate, values, with_bias(up, width));
        values *= factor;
        if (residual) values += load_some(residual + start + row, left);
        store_some(out + start + row, values, left);
      });
    }
  }

 public:
  explicit Multiplication(const MatmulArguments& product) : product(product) {}

  // False if memory ran out.
  bool run() {
    if (!(sort_by_expert() && choose_methods() && prepare_inputs())) return false;
    for (i64 at = starts[product.experts]; at < product.outputs; at++) {
      __builtin_memset(product.out + order[at] * width, 0, width * sizeof(float));
    }
    // An item is a tile row of a batch, or enough of them to fill a kernel's panel.
    const i64 rows = product.outputs > used_experts ? 2 * TILE_ROWS : TILE_ROWS;
    const i64 batch_items = ceil_div(width, rows);
    product.threads->for_runs(batch_count * batch_items, [&](i64 item, i64 end) {
      while (item < end) {
        const Batch& batch = batches[item / batch_items];
        const i64 first = item % batch_items * rows;
        const i64 count = min(min(end - item, batch.room() * MOST_ROWS / rows) * rows, width - first);
        finish_rows(batch, first, count);
        item += ceil_div(count, rows);
      }
    });
    return true;
  }
};

EXPORT int multiply(const MatmulArguments& product) { return Multiplication(product).run(); }

// Mirrors Lookup in structs.py.
struct Lookup {
  const Threads* threads;
  const CpuMatrix* matrix;
  i64 cols;
  const i64* ids;
  i64 count;
  float* out;
};

// Writes the weights of the rows `ids`. Neighbours that share a tile row are decoded together.
EXPORT int look_up(const Lookup& task) {
  const CpuMatrix& matrix = *task.matrix;
  const i64 *ids = task.ids, count = task.count, cols = task.cols;
  task.threads->for_each(ceil_div(count, TILE_ROWS), [&](i64 piece) {
    const i64 end = min((piece + 1) * TILE_ROWS, count);
    for (i64 first = piece * TILE_ROWS, next = first; first < end; first = next) {
      const i64 tile_row = ids[first] / TILE_ROWS;
      while (next < end && ids[next] / TILE_ROWS == tile_row) next++;
      matrix.kernel->dequantize({matrix.bytes, matrix.rows, cols, tile_row, 1}, ids + first,
          next - first, task.out + first * cols);
    }
  });
  return true;
}

// Only reads memory, as fast as the threads can: the limit that benchmarks compare a matmul with.
EXPORT u32 read_memory(const Threads& threads, const u8* bytes, i64 count) {
  constexpr i64 PIECE = 1 << 17;
  u32 found = 0;
  threads.for_each(count / PIECE, [&](i64 piece) {
    Word seen{};
    for (const u8 *line = bytes + piece * PIECE, *end = line + PIECE; line < end; line += 64) {
      // With no work between the loads, this is faster than prefetch_stream.
      prefetch_once(line + 6144);
      UNROLL for (int at = 0; at < 64; at += sizeof seen) seen ^= load<Word>(line + at);
    }
    __atomic_fetch_xor(&found, u32(sum_of_lanes(to_real(Ints(seen >> 8)))), __ATOMIC_RELAXED);
  });
  return found;
}
