// Groups (token, expert) pairs by expert, into runs of `slots` pairs. Each warp handles one expert
// and claims its runs from an atomic counter, so the order of the runs may vary, but not their
// contents. The output starts zeroed and 0 means empty, so a slot stores its pair's index + 1.
extern "C" __global__ void sort_pairs(const Routes routes, int pairs, int slots, int* runs, int* claimed) {
  const int expert = NOT_HELD + int(blockIdx.x), count = count_pairs_of(expert, routes, pairs);
  if (count == 0) return;
  const int first = threadIdx.x == 0 ? atomicAdd(claimed, (count - 1) / slots + 1) : 0;
  runs += i64(__shfl_sync(WHOLE_WARP, first, 0)) * slots;
  for_pairs_of(expert, routes, 0, pairs, [&](int pair, int slot) { runs[slot] = pair + 1; });
}
