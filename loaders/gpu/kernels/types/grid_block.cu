// A raw block whose indices name runs of 4 or 8 weights in a codebook. They are read as they are
// used, since a lane's share is scattered bytes; `read` only sends for them.
template <int BLOCK_BYTES, int GROUP_COLS>
struct GridBlock : FineScales {
  using Reader = RawReader<BLOCK_BYTES>;
  static constexpr int COLS = 256, GROUP = GROUP_COLS, RUN = GROUP / 4, ZERO = 64, BITS = 7;
  static constexpr bool HAS_MIN = false;
  const u8* blocks[Reader::ROWS];

  DEVICE void read(const Reader& reader) {
    UNROLL for (int r = 0; r < Reader::ROWS; r++) {
      blocks[r] = reader.blocks[r];
      prefetch(blocks[r] + reader.lane % 4 * ((BLOCK_BYTES - 1) / 3));
    }
  }

  DEVICE u32 byte_at(int row, u32 offset) const { return __ldg(blocks[row] + offset); }

  DEVICE u32 half_at(int row, u32 offset) const {
    return __ldg(reinterpret_cast<const u16*>(blocks[row] + offset));
  }

  DEVICE u32 word_at(int row, u32 offset) const {
    return __byte_perm(half_at(row, offset), half_at(row, offset + 2), 0x5410);
  }

  DEVICE u32 nibble_at(int row, u32 offset, int index) const {
    return byte_at(row, offset + index / 2) >> 4 * (index % 2) & 15;
  }

  DEVICE float factor(int row) const { return Float16::widen(half_at(row, 0), 0); }

  // A lane's word is one half of one of a strip's four octets of columns.
  static DEVICE u32 octet_of(int word) { return RUN == 8 ? threadIdx.x % 4 : 2 * word + threadIdx.x / 2 % 2; }
  static DEVICE u32 half_of(int word) { return RUN == 8 ? word : threadIdx.x % 2; }

  static DEVICE u32 four_values(const signed char* codebook, u32 index) {
    return __ldg(reinterpret_cast<const u32*>(codebook) + index);
  }

  static DEVICE u32 half_of_eight(const signed char* codebook, u32 index, int word) {
    if constexpr (RUN == 4) return four_values(codebook, 2 * index + half_of(word));
    const uint2 eight = __ldg(reinterpret_cast<const uint2*>(codebook) + index);
    return word ? eight.y : eight.x;
  }

  // An octet has an even number of minus signs, so its eighth need not be stored.
  static DEVICE u32 eight_signs(u32 seven) { return (seven & 0x7f) | __popc(seven & 0x7f) << 7; }

  static DEVICE u32 signed_codes(u32 sizes, u32 signs, int word) {
    const u32 minus = (signs >> 4 * half_of(word) & 15) * 0x00204081 & 0x01010101;
    return ((sizes | 0x40404040) ^ minus * 0x7f) + minus;
  }

  // In eighths: values of -1, 0 or 1, all moved an eighth up or down.
  static DEVICE u32 moved_codes(u32 values, bool is_down) {
    return 8 * ((values & 0x03030303) ^ 0x02020202) + (is_down ? 0x2f2f2f2f : 0x31313131);
  }
};
