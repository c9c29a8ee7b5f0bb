// Multiplies a tile's codes by rounded activations, in integers. Each lane is a row and the
// activations are broadcast, so nothing is ever summed across lanes.

#include "rounding.h"
#include "tile.h"

template <class Tile, int PLANES>
struct IntegerMethod {
  using Token = Rounded<Tile, PLANES>;
  using Plan = typename Token::Plan;
  using Plane = typename Token::Plane;
  using Strip = typename Tile::Strip;
  static constexpr int GROUP = Tile::GROUP, CHAINS = GROUP / 4 / Plan::CHAIN;
  // As many tokens at a time as leave their sums in registers.
  static constexpr int TOKENS = LANES == 16 ? 4 : 3;
  // As many decoded columns as leave room in the L1 cache for the activations.
  static constexpr int PANEL_BLOCKS = 512 / Plan::PIECES / Tile::COLS, PANEL_STRIPS = PANEL_BLOCKS * Tile::STRIPS;
  // The codes as add_dot takes them: all first pieces, and then any second ones.
  using Panel = Strip[Plan::PIECES * PANEL_STRIPS][PANEL_VECTORS];

  // Adds the dot products of one chain of words to `dots`, from chain STEP of a group to its last.
  // The group is number IN_STRIP of its strip, and number `group` of its block.
  template <bool IS_PANEL, int IN_STRIP, int STEP = 0, int V, int T>
  static INLINE void add_chains(const Strip* strips, const Plane* const (&x)[T], int group, Ints (&dots)[T][V]) {
    constexpr int PIECE = STEP / CHAINS, CHAIN = STEP % CHAINS;
    Word chains[T][V] = {};
    if constexpr (PIECE == 0 && Plan::OFFSET) {
      UNROLL for (int t = 0; t < T; t++) {
        UNROLL for (int v = 0; v < V; v++) chains[t][v] = splat(x[t]->starts[group * CHAINS + CHAIN]);
      }
    }
    UNROLL for (int word = CHAIN * Plan::CHAIN; word < (CHAIN + 1) * Plan::CHAIN; word++) {
      Word codes[V];
      UNROLL for (int v = 0; v < V; v++) {
        const Word found = strips[IS_PANEL * PIECE * PANEL_STRIPS * V + v].words[IN_STRIP * GROUP / 4 + word];
        codes[v] = IS_PANEL ? found : Plan::piece(found, PIECE);
      }
      UNROLL for (int t = 0; t < T; t++) {
        const Word four = splat(load<u32>(x[t]->values + group * GROUP + 4 * word));
        UNROLL for (int v = 0; v < V; v++) chains[t][v] = add_dot(chains[t][v], codes[v], four);
      }
    }
    UNROLL for (int t = 0; t < T; t++) {
      UNROLL for (int v = 0; v < V; v++) dots[t][v] += widen_sums(chains[t][v], Plan::weight_of_piece(PIECE));
    }
    if constexpr (STEP + 1 < Plan::PIECES * CHAINS) add_chains<IS_PANEL, IN_STRIP, STEP + 1>(strips, x, group, dots);
  }

  // Adds the products of strip `index` of V vectors of rows with T planes to `sums`.
  template <bool IS_PANEL, int V, int T>
  static INLINE void add_strip(const Strip* strips, const Plane* const (&x)[T], int index, Real (&sums)[T][V]) {
    for_constants<Strip::GROUPS>([&](auto in_strip) INLINED {
      const int group = index * Strip::GROUPS + in_strip;
      Ints dots[T][V] = {};
      add_chains<IS_PANEL, in_strip>(strips, x, group, dots);
      UNROLL for (int v = 0; v < V; v++) {
        UNROLL for (int t = 0; t < T; t++) {
          const Real dot = to_real(dots[t][v]), scale = strips[v].scales[in_strip];
          sums[t][v] = Tile::GROUPS == 1 ? dot * scale : multiply_add(dot, scale, sums[t][v]);
          if constexpr (Tile::HAS_MIN) {
            sums[t][v] = multiply_add(strips[v].offsets[in_strip], splat(x[t]->sums[group]), sums[t][v]);
          }
        }
      }
    });
  }

  // One token's sums for a tile row, straight from the tiles. Memory sets the pace here.
  static NO_INLINE void stream_row(const TileRows matrix, i64 tile_row, const Token& token, float* out) {
    Real totals[PARTS] = {};
    for (int listed = 0; listed < token.count; listed++) {
      const auto& block = token.blocks[listed];
      const Plane* planes[PLANES];
      UNROLL for (int p = 0; p < PLANES; p++) planes[p] = &block.planes[p];
      const auto add_part = [&](int part) INLINED {
        const Tile tile(Tile::place_of(matrix, tile_row, block.index, part));
        Real sums[PLANES][1] = {};
        tile.for_strips([&](int index, const Strip& strip) INLINED {
          add_strip<false>(&strip, planes, index, sums);
          // Or the compiler issues all of a block's prefetches at once, and they stall on a full queue.
          UNROLL for (int p = 0; p < PLANES; p++) compute_here(sums[p][0]);
        });
        Real sum = sums[PLANES - 1][0] * planes[PLANES - 1]->step;
        UNROLL for (int p = PLANES - 2; p >= 0; p--) sum = multiply_add(sums[p][0], splat(planes[p]->step), sum);
        totals[part] += sum;
      };
      if constexpr (Tile::GROUPS == 1) {
        UNROLL for (int part = 0; part < PARTS; part++) add_part(part);
      } else {
        NO_UNROLL for (int part = 0; part < PARTS; part++) {
          // Or the compiler broadcasts a block's activations once for all parts, and spills them.
          UNROLL for (int p = 0; p < PLANES; p++) asm volatile("" : "+r"(planes[p]));
          add_part(part);
        }
      }
    }
    __builtin_memcpy(out, totals, sizeof totals);
    sort_sums(out, token.unit);
  }

  static void stream(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    for (i64 row = 0; row < matrix.count; row++) {
      for (int t = 0; t < tokens; t++) {
        const Token& token = *reinterpret_cast<const Token*>(prepared[t]);
        stream_row(matrix, matrix.first + row, token, sums + t * stride + TILE_ROWS * row);
      }
    }
  }

  static INLINE void split_codes(Panel& panel, int strips) {
    for (int index = 0; index < strips; index++) {
      UNROLL for (int i = 0; i < 8 * PANEL_VECTORS; i++) {
        const Word codes = panel[index][i / 8].words[i % 8];
        UNROLL for (int piece = 0; piece < Plan::PIECES; piece++) {
          panel[piece * PANEL_STRIPS + index][i / 8].words[i % 8] = Plan::piece(codes, piece);
        }
      }
    }
  }

  // Adds the products of decoded blocks with TOKENS tokens to `out`. Arithmetic sets the pace here.
  static INLINE void add_panel(const Strip (*panel)[PANEL_VECTORS], int blocks, const Token* const (&tokens)[TOKENS],
                               i64 first_block, float* out, int stride) {
    Real totals[TOKENS][PANEL_VECTORS] = {};
    NO_UNROLL for (int block = 0; block < blocks; block++) {
      const Plane* planes[TOKENS];
      UNROLL for (int t = 0; t < TOKENS; t++) planes[t] = tokens[t]->blocks[first_block + block].planes;
      Real sums[TOKENS][PANEL_VECTORS] = {};
      NO_UNROLL for (int index = 0; index < Tile::STRIPS; index++) add_strip<true>(*panel++, planes, index, sums);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
          totals[t][v] = multiply_add(sums[t][v], splat(planes[t]->step), totals[t][v]);
        }
      }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        float* to = out + t * stride + LANES * v;
        store(to, first_block ? load<Real>(to) + totals[t][v] : totals[t][v]);
      }
    }
  }

  static void through_panels(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    static_assert(PLANES == 1, "only then does every token list each block once");
    if (tokens == 1) return stream(matrix, prepared, tokens, sums, stride);
    const auto token_at = [&](int t) { return reinterpret_cast<const Token*>(prepared[min(t, tokens - 1)]); };
    const i64 all_blocks = matrix.cols / Tile::COLS;
    Panel panel;
    for (i64 first = 0; first < all_blocks; first += PANEL_BLOCKS) {
      const int blocks = min<i64>(PANEL_BLOCKS, all_blocks - first);
      for (i64 row = 0; row < matrix.count; row += PANEL_TILE_ROWS) {
        Tile::decode_panel(matrix, row, first * Tile::COLS, blocks * Tile::COLS, panel);
        if constexpr (Plan::PIECES > 1 || Plan::FLIPS_SIGN) split_codes(panel, blocks * Tile::STRIPS);
        for (int start = 0; start < tokens; start += TOKENS) {
          const Token* some[TOKENS];
          UNROLL for (int t = 0; t < TOKENS; t++) some[t] = token_at(start + t);
          add_panel(panel, blocks, some, first, sums + start * stride + TILE_ROWS * row, stride);
        }
      }
    }
    for (int t = 0; t < tokens; t++) {
      for (i64 row = 0; row < matrix.count; row++) sort_sums(sums + t * stride + TILE_ROWS * row, token_at(t)->unit);
    }
  }
};
