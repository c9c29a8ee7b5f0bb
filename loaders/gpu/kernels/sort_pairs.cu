// Cuts each expert's pairs into runs of `slots`. A warp takes an expert, and claims its runs from a
// counter; their order may vary, but not their contents. All starts zeroed, so a slot has its pair + 1.
extern "C" __global__ void sort_pairs(const Routes routes, int pairs, int slots, int* runs, int* claimed) {
  const int expert = NOT_HELD + int(blockIdx.x), count = count_pairs_of(expert, routes, pairs);
  if (count == 0) return;
  const int first = threadIdx.x == 0 ? atomicAdd(claimed, (count - 1) / slots + 1) : 0;
  runs += i64(__shfl_sync(WHOLE_WARP, first, 0)) * slots;
  for_pairs_of(expert, routes, 0, pairs, [&](int pair, int slot) { runs[slot] = pair + 1; });
}
