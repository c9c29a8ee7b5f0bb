// Finding the pairs of a routed product that have one expert.

// The expert's place in the stack. All ids that the stack does not hold count as this one:
constexpr int NOT_HELD = -1;

DEVICE int expert_of(const Routes& routes, int pair) {
  const u64 expert = routes.ids[pair] - routes.first_expert;
  return expert < routes.experts ? int(expert) : NOT_HELD;
}

// A warp calls take(pair, how many came before it) for those in a range, and gets their number.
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
