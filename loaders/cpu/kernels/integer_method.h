// Multiplies tiles by rounded activations: a few tokens' as the tiles are decoded, and more tokens'
// through a panel of decoded tiles. Both add a row's terms in the same order, so they give the same bits.

#include "panels.h"
#include "strip_product.h"

template <class Tile, int PLANES>
struct IntegerMethod {
  using Token = Rounded<Tile, PLANES>;
  using Strips = StripProduct<Tile, PLANES>;
  using Plane = typename Token::Plane;
  using Operands = typename Strips::Operands;
  static constexpr bool SUMS_BLOCKS = Strips::SUMS_BLOCKS;
  // Up to this many tokens are faster without a panel.
  static constexpr int STREAMED_TOKENS = LANES == 16 ? 4 : 2;
  // As many tokens at a time as leave their dot products in registers.
  static constexpr int TOKENS = 4;
  // As many decoded columns as leave room in the L1 cache for the activations.
  static constexpr int PANEL_COLS = 512 / Token::Plan::PIECES;

  struct alignas(64) Panel {
    Operands strips[PANEL_COLS / 32][PANEL_VECTORS];
    Real factors[SUMS_BLOCKS ? PANEL_COLS / Tile::COLS : 0][PANEL_VECTORS];
  };

  static INLINE const Token& token_in(const u8* prepared) { return *reinterpret_cast<const Token*>(prepared); }

  // T tokens' sums for a tile row, straight from the tiles. Memory sets the pace here.
  template <int T>
  static NO_INLINE void stream_row(const TileRows matrix, i64 tile_row, const u8* const* prepared, float* out, int stride) {
    static_assert(T == 1 || PLANES == 1, "only with one plane do all tokens list the same blocks");
    constexpr int N = T * PLANES;
    using Sums = Real[N][1];
    Sums totals[PARTS] = {};
    for (int listed = 0; listed < token_in(prepared[0]).count; listed++) {
      const typename Token::Block* blocks[T];
      UNROLL for (int t = 0; t < T; t++) blocks[t] = &token_in(prepared[t]).blocks[listed];
      int index = listed;
      if constexpr (Token::MOST_LISTINGS > 1) index = blocks[0]->index[0];
      Tile::for_parts([&](int part) INLINED {
        // Or the compiler broadcasts a block's activations once for all parts, and spills them.
        if constexpr (Tile::STRIPS * T > 1) {
          UNROLL for (int t = 0; t < T; t++) hide_from_compiler(blocks[t]);
        }
        Sums own;
        Sums block_sums;
        clear(block_sums);
        UNROLL for (int n = 0; n < N; n++) own[n][0] = totals[part][n][0];
        const Tile tile(Tile::place_of(matrix, tile_row, index, part));
        tile.for_strips([&](int strip_index, const typename Tile::Strip& strip) INLINED {
          tile.prefetch_share(strip_index);
          const Plane* planes[N];
          UNROLL for (int n = 0; n < N; n++) planes[n] = &blocks[n / PLANES]->planes[strip_index][n % PLANES];
          Operands operands;
          operands.template take<false>(strip);
          Strips::add_codes(&operands, planes, SUMS_BLOCKS ? block_sums : own);
          Strips::add_offsets(&operands, planes, own);
          const bool ends_block = SUMS_BLOCKS && strip_index == Tile::STRIPS - 1;
          UNROLL for (int n = 0; n < N; n++) {
            if (ends_block) own[n][0] = multiply_add(block_sums[n][0], strip.factor, own[n][0]);
            // Or the compiler issues all of a block's prefetches at once, and they stall on a full queue.
            if constexpr (Tile::HAS_MIN || !SUMS_BLOCKS) own[n][0] = computed_here(own[n][0]);
            if constexpr (SUMS_BLOCKS) block_sums[n][0] = computed_here(block_sums[n][0]);
          }
        });
        UNROLL for (int n = 0; n < N; n++) totals[part][n][0] = own[n][0];
      });
    }
    for (int t = 0; t < T; t++) {
      for (int part = 0; part < PARTS; part++) {
        Real total = totals[part][(t + 1) * PLANES - 1][0];
        for (int p = PLANES - 2; p >= 0; p--) total += totals[part][t * PLANES + p][0];
        store(out + t * stride + part * LANES, total);
      }
      sort_sums(out + t * stride, token_in(prepared[t]).unit);
    }
  }

  // `tokens` is a multiple of T.
  template <int T>
  static void stream(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    for (i64 row = 0; row < matrix.count; row++) {
      for (int t = 0; t < tokens; t += T) {
        stream_row<T>(matrix, matrix.first + row, prepared + t, sums + t * stride + TILE_ROWS * row, stride);
      }
    }
  }

  using Next = NextPanel<Tile, PANEL_COLS>;

  static NO_INLINE void decode(const TileRows matrix, PanelPlace place, Panel& __restrict panel, Next& shared_next) {
    Next next = shared_next;
    Tile::for_panel_blocks(matrix, place, [&](const Tile& tile, int block, int vector) INLINED {
      tile.for_strips([&](int index, const typename Tile::Strip& strip) INLINED {
        next.template prefetch_during<Next::DECODING_TIME>();
        panel.strips[block * Tile::STRIPS + index][vector].template take<true>(strip);
        if constexpr (SUMS_BLOCKS) {
          if (index == 0) panel.factors[block][vector] = strip.factor;
        }
      });
    });
    shared_next = next;
  }

  // Adds the products of a panel with T tokens to `out`. Arithmetic sets the pace here.
  template <int T>
  static NO_INLINE void add_panel(const Panel& panel, PanelPlace place, const u8* const* prepared, float* out, int stride,
                                  Next& shared_next) {
    using Sums = Real[T][PANEL_VECTORS];
    const auto for_all = [](const auto& stage) INLINED { Strips::template for_all<T, PANEL_VECTORS>(stage); };
    Next next = shared_next;
    const Plane* firsts[T];
    UNROLL for (int t = 0; t < T; t++) firsts[t] = token_in(prepared[t]).blocks->planes[0] + place.first_col / 32;
    // Calls body(strips, planes) for `count` strips.
    const auto for_strips = [&](int first, int count, const auto& body) INLINED {
      NO_UNROLL for (i64 index = first; index < first + count; index++) {
        const Plane* planes[T];
        UNROLL for (int t = 0; t < T; t++) planes[t] = firsts[t] + index;
        body(panel.strips[index], planes);
      }
    };
    const auto load_totals = [&](Sums& totals, bool is_first) INLINED {
      for_all([&](int t, int v) INLINED { totals[t][v] = is_first ? Real{} : load<Real>(out + t * stride + LANES * v); });
    };
    if constexpr (SUMS_BLOCKS) {
      NO_UNROLL for (int block = 0; block < place.cols / Tile::COLS; block++) {
        Sums sums;
        clear(sums);
        for_strips(block * Tile::STRIPS, Tile::STRIPS, [&](const Operands* strips, const auto& planes) INLINED {
          next.template prefetch_during<T * PANEL_VECTORS>();
          Strips::add_codes(strips, planes, sums);
        });
        Sums totals;
        load_totals(totals, place.first_col == 0 && block == 0);
        for_strips(block * Tile::STRIPS, Tile::STRIPS, [&](const Operands* strips, const auto& planes) INLINED {
          Strips::add_offsets(strips, planes, totals);
        });
        for_all([&](int t, int v) INLINED {
          store(out + t * stride + LANES * v, multiply_add(sums[t][v], panel.factors[block][v], totals[t][v]));
        });
      }
    } else {
      Sums totals;
      load_totals(totals, place.first_col == 0);
      for_strips(0, place.cols / 32, [&](const Operands* strips, const auto& planes) INLINED {
        next.template prefetch_during<T * PANEL_VECTORS>();
        Strips::add_codes(strips, planes, totals);
        Strips::add_offsets(strips, planes, totals);
      });
      for_all([&](int t, int v) INLINED { store(out + t * stride + LANES * v, totals[t][v]); });
    }
    shared_next = next;
  }

  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    static_assert(PLANES == 1, "only then does every token list each block once");
    if (tokens > STREAMED_TOKENS) return through_panels(matrix, prepared, tokens, sums, stride);
    for_constants<STREAMED_TOKENS + 1, 1>([&](auto count) INLINED {
      if (tokens == count) stream<count>(matrix, prepared, tokens, sums, stride);
    });
  }

  static void through_panels(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    Panel panel;
    for_panels<Tile, PANEL_COLS>(matrix, tokens, sizeof(Plane), [&](PanelPlace place, Next& next) INLINED {
      decode(matrix, place, panel, next);
      for (int first = 0; first < tokens;) {
        // No token is left by itself, which would be slow.
        const int count = tokens - first == TOKENS + 1 ? ceil_div(TOKENS + 1, 2) : min(tokens - first, TOKENS);
        float* out = sums + first * stride + TILE_ROWS * place.row;
        for_constants<TOKENS + 1, 2>([&](auto size) INLINED {
          if (count == size) add_panel<size>(panel, place, prepared + first, out, stride, next);
        });
        first += count;
      }
    });
    for (int t = 0; t < tokens; t++) {
      const float unit = token_in(prepared[t]).unit;
      for (i64 row = 0; row < matrix.count; row++) sort_sums(sums + t * stride + TILE_ROWS * row, unit);
    }
  }
};
