// Dequantizes the codes that share a scale, in two instructions each. A byte permutation puts the
// code in the mantissa of BASE, giving BASE + code, and one fma scales that and subtracts BASE.
template <class Block>
struct GroupDecoder {
  static constexpr bool FITS_7_BITS = Block::BITS < 8;
  static constexpr float BASE = FITS_7_BITS ? 128 : 32768;
  float scale, offset;

  DEVICE GroupDecoder(const Block& block, int row, int group) : scale(block.scale(row, group)) {
    if constexpr (Block::HAS_MIN) {
      offset = fmaf(scale, -BASE, -block.minimum(row, group));
    } else {
      offset = scale * -(BASE + Block::ZERO);
    }
  }

  DEVICE float weight(u32 codes, int index) const {
    const u32 select = FITS_7_BITS ? 0x7044 + 0x100 * index : 0x7404 + 0x10 * index;
    return fmaf(__uint_as_float(__byte_perm(codes, __float_as_uint(BASE), select)), scale, offset);
  }
};
