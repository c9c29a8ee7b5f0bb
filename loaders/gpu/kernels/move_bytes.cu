// Converts raw GGUF blocks to any packed layout, or back, using a table of byte moves derived from
// the layout's contract. A thread block handles one tile, and a thread gathers one target byte at a
// time.

constexpr int MAX_PLANES = 4;
constexpr int WORD_BYTES = sizeof(uint4), STAGED_WORDS = 256;

// Mirrors PLANE in arguments.py. Unused planes have a tile_offset past the tile's end.
struct Plane {
  i64 start, tile_row_stride, block_stride, strip_stride;
  u32 tile_offset, strip_bytes;
};

// Mirrors MOVE in arguments.py. Rows are numbered through all experts, without their padding.
struct Move {
  Plane planes[MAX_PLANES];
  const u32* table;  // [depth][target byte]: source byte | mask << 16 | (shift + 8) << 24
  u8* tiles;         // starts at tile row `tiles_start`
  u8* raw;           // holds rows [first_row, end_row)
  int to_tiles, depth, target_bytes;
  int rows_in_tile, block_bytes, row_blocks;
  int expert_rows, expert_tile_rows;
  int tiles_start, first_tile_row, first_row, end_row;
};

extern "C" __global__ void move_bytes(const Move move) {
  const int tile_row = move.first_tile_row + blockIdx.x / move.row_blocks;
  const int block = blockIdx.x % move.row_blocks;
  const int expert_start = tile_row / move.expert_tile_rows * move.expert_rows;
  const int first_row = expert_start + tile_row % move.expert_tile_rows * move.rows_in_tile;
  const int end_row = min(move.end_row, expert_start + move.expert_rows);

  const auto in_tile = [&](u32 byte) {
    Plane plane = move.planes[0];
    UNROLL for (int i = 1; i < MAX_PLANES; i++) {
      if (byte >= move.planes[i].tile_offset) plane = move.planes[i];
    }
    byte -= plane.tile_offset;
    const i64 tile = (tile_row - move.tiles_start) * plane.tile_row_stride + block * plane.block_stride;
    const i64 strip = byte / plane.strip_bytes * plane.strip_stride;
    return move.tiles + plane.start + tile + strip + byte % plane.strip_bytes;
  };
  // Null for a row that is padding, or that another launch handles.
  const auto in_raw = [&](u32 byte) -> u8* {
    const int row = first_row + byte / move.block_bytes;
    if (row < move.first_row || row >= end_row) return nullptr;
    const i64 raw_block = i64(row - move.first_row) * move.row_blocks + block;
    return move.raw + raw_block * move.block_bytes + byte % move.block_bytes;
  };

  const auto gather = [&](int target) {
    u32 bits = 0;
    NO_UNROLL for (int level = 0; level < move.depth; level++) {
      const u32 entry = move.table[level * move.target_bytes + target];
      const u32 source = entry & 0xffff, mask = byte_of(entry, 2);
      const u8* from = move.to_tiles ? in_raw(source) : in_tile(source);
      if (from) bits |= (*from & mask) << byte_of(entry, 3) >> 8;
    }
    return bits;
  };

  // The strips of every shipped layout are whole words.
  bool stores_words = move.to_tiles;
  UNROLL for (int i = 0; i < MAX_PLANES; i++) {
    if (move.planes[i].strip_bytes % WORD_BYTES) stores_words = false;
  }
  if (!stores_words) {
    for (int target = threadIdx.x; target < move.target_bytes; target += blockDim.x) {
      u8* const to = move.to_tiles ? in_tile(target) : in_raw(target);
      if (to == nullptr) continue;
      // A zero in a tile may stand for a row that another launch fills. No byte has two rows' bits.
      const u32 bits = gather(target);
      if (bits || !move.to_tiles) *to = bits;
    }
    return;
  }

  // Tiles may lie in host memory, where each store crosses the bus. So their bytes are collected
  // here, and leave in words, with neighbouring threads storing neighbouring words.
  __shared__ uint4 staged[STAGED_WORDS];
  const int tile_end_row = min(first_row + move.rows_in_tile, expert_start + move.expert_rows);
  const bool is_shared_tile = first_row < move.first_row || tile_end_row > move.end_row;
  for (int start = 0; start < move.target_bytes; start += sizeof staged) {
    const int bytes = min(move.target_bytes - start, int(sizeof staged));
    for (int byte = threadIdx.x; byte < bytes; byte += blockDim.x) {
      reinterpret_cast<u8*>(staged)[byte] = gather(start + byte);
    }
    __syncthreads();
    for (int index = threadIdx.x; index < bytes / WORD_BYTES; index += blockDim.x) {
      uint4* const to = reinterpret_cast<uint4*>(in_tile(start + index * WORD_BYTES));
      uint4 word = staged[index];
      // Another launch, before or after this one, fills the other rows of a tile that began zeroed.
      if (is_shared_tile) {
        const uint4 held = *to;
        word = {word.x | held.x, word.y | held.y, word.z | held.z, word.w | held.w};
      }
      *to = word;
    }
    __syncthreads();
  }
}
