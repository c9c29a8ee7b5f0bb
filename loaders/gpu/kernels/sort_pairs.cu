// Groups (token, expert) pairs by expert, into runs of `slots` pairs: a counting sort in one thread
// block. Atomics decide where a pair lands among its expert's, which changes no result.
//
// Everything starts zeroed, and 0 means an empty slot, so a slot stores its pair's index + 1.
// `counters` has one for the runs that are claimed, one for NOT_HELD, and one for each expert.
extern "C" __global__ __launch_bounds__(1024) void sort_pairs(const Routes routes, int pairs, int slots,
                                                              int* runs, int* counters) {
  int* const cursors = counters + 1 - NOT_HELD;
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(cursors + expert_of(routes, pair), 1);
  __syncthreads();
  // Each expert's count becomes the index of its first slot.
  for (int expert = NOT_HELD + int(threadIdx.x); expert < routes.experts; expert += blockDim.x) {
    const int count = atomicAdd(cursors + expert, 0);
    if (count) atomicAdd(cursors + expert, atomicAdd(counters, (count - 1) / slots + 1) * slots - count);
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    runs[atomicAdd(cursors + expert_of(routes, pair), 1)] = pair + 1;
  }
}
