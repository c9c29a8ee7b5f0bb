// Reductions over a thread block of whole warps. Every thread must call one, and gets its result.

// `IN_WARP` reduces over a warp. Zero must leave its result unchanged.
template <class T, T (*IN_WARP)(T)>
DEVICE T reduce_in_block(T value) {
  __shared__ T by_warp[WARP];
  const int lane = threadIdx.x % WARP;
  value = IN_WARP(value);
  if (lane == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = IN_WARP(lane < blockDim.x / WARP ? by_warp[lane] : 0);
  // The next call overwrites `by_warp`.
  __syncthreads();
  return value;
}

DEVICE float sum_in_block(float value) { return reduce_in_block<float, sum_in_warp>(value); }
