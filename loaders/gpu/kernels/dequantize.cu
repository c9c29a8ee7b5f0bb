// Dequantizes a matrix, one tile per warp. Every step but the last subtraction is exact in fp32,
// and the order is ggml's, so the values match ggml's bit for bit, down to the sign of zero.

template <class Block>
DEVICE float exact_weight(const Block& block, int row, int strip, int word, int index) {
  const int group = group_of<Block>(strip, word);
  // The ulp of 2^23 is 1, so putting a byte in its mantissa avoids a slow int-to-float conversion.
  const u32 biased = __byte_perm(block.codes(row, strip, word), 0x4b000000, 0x7440 + index);
  const float code = __uint_as_float(biased) - (8388608.0f + Block::ZERO);
  if constexpr (Block::HAS_MIN) {
    return fmaf(block.scale(row, group), code, -block.minimum(row, group));
  } else {
    return multiply_with_subnormals(block.scale(row, group), code);
  }
}

template <class Output, int N>
DEVICE void store_run(u8* to, const float (&values)[N]) {
  if constexpr (Output::BYTES == 4) {
    UNROLL for (int i = 0; i < N; i += 4) {
      *reinterpret_cast<float4*>(to + 4 * i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  } else {
    u32 pairs[N / 2];
    UNROLL for (int i = 0; i < N / 2; i++) pairs[i] = Output::narrow(values[2 * i], values[2 * i + 1]);
    if constexpr (N == 8) {
      *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    } else {
      *reinterpret_cast<uint2*>(to) = {pairs[0], pairs[1]};
    }
  }
}

template <class Block, class Output>
DEVICE void store_block(const Block& block, int row, u8* to) {
  using Reader = typename Block::Reader;
  UNROLL for (int strip = 0; strip < Block::COLS / 32; strip++) {
    UNROLL for (int word = 0; word < Reader::WORDS; word += Block::RUN / 4) {
      float values[Block::RUN];
      UNROLL for (int i = 0; i < Block::RUN; i++) {
        values[i] = exact_weight(block, row, strip, word + i / 4, i % 4);
      }
      const int column = 32 * strip + Reader::template column<Block::RUN>(threadIdx.x, word);
      store_run<Output>(to + column * Output::BYTES, values);
    }
  }
}

// `items` counts tile rows or, if `wanted` has ids, the single rows to look up. An id that is out
// of range gives a row of NaN, since a kernel cannot raise an error.
template <class Block, class Output>
DEVICE void dequantize(const Matrix& matrix, int row_blocks, RowIds wanted, int items, u8* out) {
  using Reader = typename Block::Reader;
  constexpr int BLOCK_BYTES = Block::COLS * Output::BYTES;
  const int lane = threadIdx.x;
  const u32 tile = blockIdx.x * blockDim.y + threadIdx.y;
  const int item = tile / row_blocks, column = tile % row_blocks;
  if (item >= items) return;
  const auto place = [&](i64 out_row) { return out + (out_row * row_blocks + column) * BLOCK_BYTES; };

  const i64 id = wanted.ids ? wanted[item] : i64(item) * Reader::TILE_ROWS;
  if (id < 0 || id >= matrix.rows) {
    const float values[4] = {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
    for (int first = 4 * lane; first < Block::COLS; first += 4 * WARP) {
      store_run<Output>(place(item) + first * Output::BYTES, values);
    }
    return;
  }
  const int tile_row = int(id) / Reader::TILE_ROWS;
  Block block;
  block.read(Reader(matrix, tile_row, column, row_blocks, lane));
  UNROLL for (int r = 0; r < Reader::ROWS; r++) {
    const int row = tile_row * Reader::TILE_ROWS + Reader::row(lane, r);
    if (wanted.ids ? row == id : row < matrix.rows) {
      store_block<Block, Output>(block, r, place(wanted.ids ? item : row));
    }
  }
}
