// Multiplies many tokens' rounded activations by panels of decoded strips. A row's terms are added in
// the same order as in integer_stream.h, so that a token gets the same bits either way.

#include "panels.h"
#include "strip_product.h"

// IS_PAIRED chooses Winograd's inner product, which is for many tokens.
template <class Tile, bool IS_PAIRED>
struct IntegerPanels {
  using Token = Rounded<Tile, 1>;
  using Strips = StripProduct<Tile, 1, IS_PAIRED>;
  using Plane = typename Token::Plane;
  using Operands = typename Strips::Operands;
  static constexpr bool SUMS_BLOCKS = Strips::SUMS_BLOCKS;
  // As many tokens at a time as leave their dot products in registers.
  static constexpr int TOKENS = LANES == 16 ? 6 : 4;
  // As many decoded columns as leave room in the L1 cache for the activations.
  static constexpr int PANEL_COLS = (16 << 10) / (PANEL_VECTORS * LANES * Token::Plan::PIECES);

  struct alignas(64) Panel {
    Operands strips[PANEL_COLS / 32][PANEL_VECTORS];
    Real factors[SUMS_BLOCKS ? PANEL_COLS / Tile::COLS : 0][PANEL_VECTORS];
  };

  using Next = NextPanel<Tile, PANEL_COLS>;

  static NO_INLINE void decode(const TileRows matrix, PanelPlace place, Panel& __restrict panel, Next& shared_next) {
    Next next = shared_next;
    Tile::for_panel_blocks(matrix, place, [&](const Tile& tile, int block, int vector) INLINED {
      tile.for_strips([&](int index, const typename Tile::Strip& strip) INLINED {
        next.template prefetch_during<Next::DECODING_TIME>();
        panel.strips[block * Tile::STRIPS + index][vector].template take<true>(strip);
      });
      if constexpr (SUMS_BLOCKS) panel.factors[block][vector] = tile.factor();
    });
    shared_next = next;
  }

  // Adds the products of a panel with T tokens to `out`. Arithmetic sets the pace here.
  template <int T>
  static INLINE void add_panel(const Panel& panel, PanelPlace place, const u8* const* prepared, float* out, int stride,
                               Next& next) {
    using Sums = Real[T][PANEL_VECTORS];
    const auto for_all = [](const auto& stage) INLINED { Strips::template for_all<T, PANEL_VECTORS>(stage); };
    const Plane* firsts[T];
    UNROLL for (int t = 0; t < T; t++) firsts[t] = Token::in(prepared[t]).blocks->planes[0] + place.first_col / 32;
    // Calls body(strips, planes) for `count` strips.
    const auto for_strips = [&](int first, int count, const auto& body) INLINED {
      NO_UNROLL for (i64 index = first; index < first + count; index++) {
        const Plane* planes[T];
        UNROLL for (int t = 0; t < T; t++) planes[t] = firsts[t] + index;
        body(panel.strips[index], planes);
      }
    };
    const auto load_totals = [&](Sums& totals, bool is_first) INLINED {
      for_all([&](int t, int v) INLINED {
        totals[t][v] = is_first ? Real{} : load<Real>(out + t * stride + LANES * v);
      });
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
          Strips::subtract_mins(strips, planes, totals);
        });
        for_all([&](int t, int v) INLINED {
          store(out + t * stride + LANES * v, multiply_add(sums[t][v], panel.factors[block][v], totals[t][v]));
        });
      }
    } else {
      // Winograd's loop has no room for more instructions, and with many tokens the bursts are short.
      if constexpr (IS_PAIRED) next.prefetch_burst(T * PANEL_VECTORS * PANEL_COLS / 32);
      Sums totals;
      load_totals(totals, place.first_col == 0);
      for_strips(0, place.cols / 32, [&](const Operands* strips, const auto& planes) INLINED {
        if constexpr (!IS_PAIRED) next.template prefetch_during<T * PANEL_VECTORS>();
        Strips::add_codes(strips, planes, totals);
        Strips::subtract_mins(strips, planes, totals);
      });
      for_all([&](int t, int v) INLINED { store(out + t * stride + LANES * v, totals[t][v]); });
    }
  }

  // For at least two tokens.
  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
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
      const float unit = Token::in(prepared[t]).unit;
      for (i64 row = 0; row < matrix.count; row++) sort_sums(sums + t * stride + TILE_ROWS * row, unit);
    }
  }
};
