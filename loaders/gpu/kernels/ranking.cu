// Packs a score and its index into one integer key, so that an integer maximum, taken in any order,
// gives the argmax. Ties go to the lowest index, and NaN beats everything, as in NumPy and torch.
// No key is 0.

DEVICE u64 rank_key(float score, u32 index) {
  const u32 bits = score != score ? 0x7fffffff : score == 0 ? 0 : __float_as_uint(score);
  const u32 ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return u64(ordered) << 32 | ~index;
}

DEVICE u32 index_of_key(u64 key) { return ~u32(key); }

DEVICE u64 best_in_warp(u64 key) {
  UNROLL for (int distance = WARP / 2; distance; distance /= 2) {
    key = max(key, __shfl_xor_sync(WHOLE_WARP, key, distance));
  }
  return key;
}
