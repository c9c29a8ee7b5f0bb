// Everything between the fused QKV projection and attention: per-head RMSNorm of Q and K, RoPE, and
// the write to the KV cache. A warp handles one head of one token. Every floating-point array has
// the activations' dtype.

// Mirrors ROTARY in arguments.py.
struct Rotary {
  const void* qkv;     // [token][query heads, then key heads, then value heads][size]
  const void* angles;  // [position][size]: the cosines of a head's pairs, and then their sines
  const void* norms[2];  // RMSNorm's weights for queries and for keys, or null
  const i64* first_position;
  void* queries;  // [head][token][size]
  void* cache;    // [key heads, then value heads][capacity][size]
  int heads, kv_heads, size, capacity;
  // Whether the elements that rotate together are adjacent in qkv. The output always has them half
  // a head apart (NeoX style).
  int interleaved;
  Dtype dtype;
  float epsilon;
};

extern "C" __global__ void rotate_and_cache(const Rotary rotary) {
  const int token = blockIdx.x, head = blockIdx.y, size = rotary.size, half = size / 2;
  const i64 position = *rotary.first_position + token, source = (i64(token) * gridDim.y + head) * size;
  if (position >= rotary.capacity) return;
  const bool is_query = head < rotary.heads;
  const i64 row = is_query ? i64(head) * gridDim.x + token
                           : i64(head - rotary.heads) * rotary.capacity + position;
  const auto read = [&](const void* array, i64 index) { return load_number(array, rotary.dtype, index); };
  const auto write = [&](int index, float value) {
    store_number(is_query ? rotary.queries : rotary.cache, rotary.dtype, row * size + index, value);
  };

  if (head >= rotary.heads + rotary.kv_heads) {
    for (int i = threadIdx.x; i < size; i += WARP) write(i, read(rotary.qkv, source + i));
    return;
  }
  const void* norm = is_query ? rotary.norms[0] : rotary.norms[1];
  float factor = 1;
  if (norm) {
    float squares = 0;
    for (int i = threadIdx.x; i < size; i += WARP) {
      squares = fmaf(read(rotary.qkv, source + i), read(rotary.qkv, source + i), squares);
    }
    factor = rsqrtf(__fdividef(sum_in_warp(squares), size) + rotary.epsilon);
  }
  for (int i = threadIdx.x; i < half; i += WARP) {
    float first = read(rotary.qkv, source + (rotary.interleaved ? 2 * i : i));
    float second = read(rotary.qkv, source + (rotary.interleaved ? 2 * i + 1 : i + half));
    if (norm) {
      first *= factor * read(norm, i);
      second *= factor * read(norm, i + half);
    }
    const float cosine = read(rotary.angles, position * size + i);
    const float sine = read(rotary.angles, position * size + i + half);
    write(i, first * cosine - second * sine);
    write(i + half, second * cosine + first * sine);
  }
}
