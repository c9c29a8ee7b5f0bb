// A GPU's cache of experts that live in host memory. Around an MoE matmul, plan_experts finds the
// misses and gives them slots, fetch_experts copies them, and release_experts ends the visit.
// launch/expert_cache.py mirrors the structs, and self_tests/cache_policy.py has the policy in Python.

constexpr int SLOT_BITS = 20, WORD = 16;

// All of a cache's tables start zeroed.
struct CacheState {
  u64 visitor;  // Nonzero while a visit holds the cache. Any other visit then does without it.
  i64 clock;    // Counts the tensors that have been multiplied in decoding.
  u64 hits, misses;
};

struct Entry {
  i64 priority;  // It outlasts an eviction, so an expert's earlier uses still count.
  int slot;      // Plus 1, or 0 if the expert is not cached.
};

struct Slot {
  i64 priority;  // 0 if it is empty.
  i64 last_use;
  Entry* owner;
};

// One tensor's experts, and the pool of slots for their size.
struct CachedTensor {
  const u8* home;
  Entry* entries;
  Slot* slots;
  u8* pool;
  u8* staging;  // If set, room for the experts that get no slot. If not, they are read at home.
  i64 expert_bytes, slot_bytes;
  int slot_count;
};

struct Copy {
  const u8* from;
  u8* to;
  i64 words;
  Slot* slot;
};

struct Visit {
  Routes routes;
  CachedTensor tensors[MAX_SEGMENTS];
  CacheState* state;  // Null if there is no cache.
  // The rest of the pointers are to this visit's scratch memory, whose address also names it.
  Copy* copies;
  int* counts;  // Of copies, and of the experts in `used`.
  int* used;
  int pairs, tensor_count;
  int half_life;  // In ticks of the clock.
  int is_prefill;
};

// A priority p stands for 2^((p - now) / half_life) uses, so it decays without being touched. One
// more use is a smooth maximum of p and now.
DEVICE i64 after_use(i64 priority, i64 now, i64 half_life) {
  const i64 overlap = priority ? max(4 * half_life - abs(priority - now), 0ll) : 0;
  return max(priority, now) + overlap * overlap / (16 * half_life);
}

// Lists the wanted experts that the ids name, in order.
DEVICE int list_used(const Visit& visit) {
  const Routes& routes = visit.routes;
  for (int i = threadIdx.x; i < routes.wanted; i += blockDim.x) visit.used[i] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < visit.pairs; pair += blockDim.x) {
    const u32 index = expert_of(routes, pair) - routes.first_wanted;
    if (index < routes.wanted) visit.used[index] = 1;
  }
  __syncthreads();
  if (threadIdx.x < WARP) {
    int count = 0;
    for (int first = 0; first < routes.wanted; first += WARP) {
      const int index = first + threadIdx.x;
      const bool is_used = index < routes.wanted && visit.used[index];
      const u32 lanes = __ballot_sync(WHOLE_WARP, is_used);
      if (is_used) visit.used[count + __popc(lanes & ((1u << threadIdx.x) - 1))] = routes.first_wanted + index;
      count += __popc(lanes);
    }
    if (threadIdx.x == 0) visit.counts[1] = count;
  }
  __syncthreads();
  return visit.counts[1];
}

// The key of this thread's best victim, or 0: the lowest priority, and then the first slot.
DEVICE u64 own_victim(const CachedTensor& tensor, i64 now) {
  u64 best = 0;
  for (int index = threadIdx.x; index < tensor.slot_count; index += blockDim.x) {
    const Slot& slot = tensor.slots[index];
    if (slot.last_use != now) best = max(best, ~(u64(slot.priority) << SLOT_BITS | index));
  }
  return best;
}

// Gives each of a tensor's used experts its place. All threads take the same path, and count alike.
DEVICE void place_experts(const Visit& visit, int index, int used, bool has_cache, i64 now, int& copies, int& hits) {
  const CachedTensor& tensor = visit.tensors[index];
  bool has_scanned = false;
  u64 own = 0;
  for (int i = 0; i < used; i++) {
    const int expert = visit.used[i];
    const u8* const home = tensor.home + expert * tensor.expert_bytes;
    const u64 offset = u64(home) % WORD;
    const Entry entry = has_cache ? tensor.entries[expert] : Entry{};
    int slot = entry.slot - 1;
    if (has_cache && !entry.slot) {
      if (!has_scanned) own = own_victim(tensor, now), has_scanned = true;
      const u64 victim = ~best_in_block(own);
      // Prefill takes only empty slots, and a miss displaces only what is used clearly less.
      const i64 bar = visit.is_prefill ? 1 : max(entry.priority - visit.half_life / 16, 1ll);
      if (victim >> SLOT_BITS < bar) slot = victim % (1 << SLOT_BITS);
    }
    u8* const to = slot >= 0 ? tensor.pool + slot * tensor.slot_bytes
                             : tensor.staging ? tensor.staging + i * tensor.slot_bytes : nullptr;
    const bool is_copied = to && !entry.slot;
    if (threadIdx.x == max(slot, 0) % blockDim.x) {
      const_cast<i64*>(visit.routes.moves)[index * visit.routes.experts + expert] = to ? to + offset - home : 0;
      Slot* const taken = is_copied && slot >= 0 ? tensor.slots + slot : nullptr;
      if (is_copied) visit.copies[copies] = {home - offset, to, i64(offset + tensor.expert_bytes + WORD - 1) / WORD, taken};
      if (taken) {
        if (taken->owner) taken->owner->slot = 0;
        *taken = {max(entry.priority, 1ll), visit.is_prefill ? 0 : now, tensor.entries + expert};
        taken->owner->slot = slot + 1;
        own = own_victim(tensor, now);
      }
    }
    copies += is_copied, hits += entry.slot != 0;
  }
  __syncthreads();
}

// One thread block.
extern "C" __global__ __launch_bounds__(1024) void plan_experts(const __grid_constant__ Visit visit) {
  __shared__ bool has_cache;
  __shared__ i64 now;
  CacheState* const state = visit.state;
  if (threadIdx.x == 0) {
    has_cache = state && atomicCAS(&state->visitor, 0, u64(visit.copies)) == 0;
    __threadfence();
    now = has_cache && !visit.is_prefill ? state->clock += visit.tensor_count : -1;
  }
  const int used = list_used(visit);
  // Everything that this visit uses is marked first, so that none of it is evicted.
  for (int index = 0; index < visit.tensor_count && now > 0; index++) {
    const CachedTensor& tensor = visit.tensors[index];
    for (int i = threadIdx.x; i < used; i += blockDim.x) {
      Entry& entry = tensor.entries[visit.used[i]];
      entry.priority = after_use(entry.priority, now, visit.half_life);
      if (entry.slot) tensor.slots[entry.slot - 1] = {entry.priority, now, &entry};
    }
    __syncthreads();
  }
  int copies = 0, hits = 0;
  for (int index = 0; index < visit.tensor_count; index++) place_experts(visit, index, used, has_cache, now, copies, hits);
  if (threadIdx.x > 0) return;
  visit.counts[0] = copies;
  if (now > 0) state->hits += hits, state->misses += used * visit.tensor_count - hits;
}

// Each thread asks for several words before it stores one, to cover the latency of the bus.
extern "C" __global__ void fetch_experts(const Copy* copies, const int* count) {
  constexpr int WORDS = 4;
  const i64 threads = gridDim.x * blockDim.x;
  for (int index = 0; index < *count; index++) {
    const Copy copy = copies[index];
    for (i64 first = blockIdx.x * blockDim.x + threadIdx.x; first < copy.words; first += WORDS * threads) {
      u32 held[WORDS][4] = {};
      UNROLL for (int i = 0; i < WORDS; i++) {
        if (first + i * threads < copy.words) load_weights<4>(copy.from + WORD * (first + i * threads), held[i]);
      }
      UNROLL for (int i = 0; i < WORDS; i++) {
        if (first + i * threads < copy.words) {
          reinterpret_cast<uint4*>(copy.to)[first + i * threads] = {held[i][0], held[i][1], held[i][2], held[i][3]};
        }
      }
    }
  }
}

// One thread. If the host was interrupted before it launched the copies, their slots are emptied.
extern "C" __global__ void release_experts(CacheState* state, const Copy* copies, const int* count, int is_fetched) {
  if (atomicAdd(&state->visitor, 0) != u64(copies)) return;
  for (int index = 0; !is_fetched && index < *count; index++) {
    if (Slot* const slot = copies[index].slot) slot->owner->slot = 0, *slot = {};
  }
  __threadfence();
  atomicExch(&state->visitor, 0);
}
