// Assigns tokens to thread blocks in an MoE matmul. Each takes a "run": up to TOKENS (token,
// expert) pairs that have the same expert. A slot is a pair's index within its run.

struct Run {
  int pairs[64], count, expert;
};

__shared__ Run run;

// There are enough thread blocks without slices of columns.
DEVICE u32 own_slice() { return 0; }
DEVICE u32 all_splits() { return blockDim.y; }

template <int TOKENS>
struct Pass {
  // Finds this thread block's run. Returns false if there is nothing to multiply.
  static DEVICE bool begin(const Product& product) {
    if (own_warp() == 0) product.routes.runs ? read_run(product.routes) : find_run(product);
    __syncthreads();
    if (run.expert == NOT_HELD) fill_outputs(product);
    return run.count > 0 && u32(run.expert - product.routes.first_wanted) < product.routes.wanted;
  }

  static DEVICE int tokens(const Product&) { return run.count; }
  static DEVICE int output(int slot) { return run.pairs[slot]; }

  // The row of x for a slot. Slots past the last token read the last token again.
  static DEVICE i64 input(const Product& product, int slot) {
    return u32(run.pairs[min(slot, run.count - 1)]) / u32(product.routes.pairs_in_input);
  }

  static DEVICE const u8* activations(const Product& product, int slot, int col) {
    return product.x + 2 * (input(product, slot) * product.cols + col);
  }

  static DEVICE Matrix matrix(const Product& product, Matrix segment) {
    const Routes& routes = product.routes;
    if (routes.moves) segment.tiles += routes.moves[segment.tensor * routes.experts + run.expert];
    segment.tiles += run.expert * segment.expert_bytes;
    segment.side_plane += 2 * i64(run.expert) * segment.expert_rows;
    return segment;
  }

  static DEVICE float bias(const Product& product, int row) {
    return load_number(product.bias, product.bias_dtype, i64(run.expert) * product.routes.bias_stride + row);
  }

  static DEVICE float complete(const Product& product, int slot, i64 index, float value) {
    const Routes& routes = product.routes;
    if (routes.gate_of_y != Gate::NONE) {
      value = gated(routes.gate_of_y, load_number(product.y, product.y_dtype, index), value);
    }
    if (routes.scales) value *= routes.scales[run.expert];
    return routes.factors ? value * load_number(routes.factors, routes.factor_dtype, output(slot)) : value;
  }

 private:
  // Without sort_pairs, there is a thread block for each pair. It has a run only if its pair starts
  // one, that is, if the expert's earlier pairs number a multiple of TOKENS.
  static DEVICE void find_run(const Product& product) {
    const int own = blockIdx.y, expert = expert_of(product.routes, own);
    const int end = count_pairs_of(expert, product.routes, own) % TOKENS ? own : product.tokens;
    const int count = for_pairs_of(expert, product.routes, own, end, [](int pair, int slot) {
      if (slot < TOKENS) run.pairs[slot] = pair;
    });
    if (threadIdx.x == 0) run.count = min(count, TOKENS), run.expert = expert;
  }

  static DEVICE void read_run(const Routes& routes) {
    const int* slots = routes.runs + (i64(blockIdx.z) * gridDim.y + blockIdx.y) * TOKENS;
    int count = 0;
    UNROLL for (int first = 0; first < TOKENS; first += WARP) {
      const int slot = first + threadIdx.x, pair = slot < TOKENS ? slots[slot] - 1 : -1;
      if (pair >= 0) run.pairs[slot] = pair;
      count += __popc(__ballot_sync(WHOLE_WARP, pair >= 0));
    }
    if (threadIdx.x == 0) run.count = count, run.expert = count ? expert_of(routes, slots[0] - 1) : NOT_HELD;
  }

  // Writes zeros for an expert that another rank holds. An id that is out of range gives NaN, since
  // a kernel cannot raise an error.
  static DEVICE void fill_outputs(const Product& product) {
    const int threads = WARP * block_warps();
    NO_UNROLL for (int slot = 0; slot < run.count; slot++) {
      const bool exists = u64(product.routes.ids[output(slot)]) < product.routes.all_experts;
      NO_UNROLL for (int col = blockIdx.x * threads + own_thread(); col < product.y_stride; col += gridDim.x * threads) {
        store_number(product.y, product.y_dtype, i64(output(slot)) * product.y_stride + col, exists ? 0 : not_a_number());
      }
    }
  }
};
