// Finds the (token, expert) pairs of an MoE matmul that belong to one expert.

// expert_of gives an index among the experts held on this GPU, or NOT_HELD for any other id.
constexpr int NOT_HELD = -1;

DEVICE int expert_of(const Routes& routes, int pair) {
  const u64 expert = routes.ids[pair] - routes.first_expert;
  return expert < routes.experts ? int(expert) : NOT_HELD;
}

// Run by a whole warp. Calls take(pair, number of earlier matches) for each of the expert's pairs
// in [first, end), and returns how many there are.
template <class Take>
DEVICE int for_pairs_of(int expert, const Routes& routes, int first, int end, Take take) {
  int count = 0;
  NO_UNROLL for (; first < end; first += WARP) {
    const int pair = first + threadIdx.x;
    const bool is_chosen = pair < end && expert_of(routes, pair) == expert;
    const u32 chosen = __ballot_sync(WHOLE_WARP, is_chosen);
    if (is_chosen) take(pair, count + __popc(chosen & ((1u << threadIdx.x) - 1)));
    count += __popc(chosen);
  }
  return count;
}

DEVICE int count_pairs_of(int expert, const Routes& routes, int end) {
  return for_pairs_of(expert, routes, 0, end, [](int, int) {});
}
