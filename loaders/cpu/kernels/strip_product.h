// The product of a strip of decoded codes with rounded activations, in integers. Each lane is a row
// and the activations are broadcast, so nothing is ever summed across lanes.

#include "rounding.h"
#include "tile.h"

template <class Tile, int PLANES>
struct StripProduct {
  using Plan = typename Rounded<Tile, PLANES>::Plan;
  using Plane = typename Rounded<Tile, PLANES>::Plane;
  static constexpr int GROUPS = 32 / Tile::GROUP, CHAINS = 8 / Plan::CHAIN;
  // The instruction that widens 16-bit sums can apply a group's multiplier for free. A block's
  // products are then summed apart, and multiplied by its factor at the end.
  static constexpr bool SUMS_BLOCKS = HAS_NARROW_SUMS && Tile::HAS_WHOLE_MULTIPLIERS;

  // A strip of one vector of rows, as add_dot takes it.
  struct Operands {
    Word pieces[Plan::PIECES][8];
    Shorts multipliers[SUMS_BLOCKS ? GROUPS : 0];
    Real scales[SUMS_BLOCKS ? 0 : GROUPS], offsets[Tile::HAS_MIN ? GROUPS : 0];

    INLINE void take(const typename Tile::Strip& strip) {
      for_constants<8 * Plan::PIECES>([&](auto i) INLINED { pieces[i / 8][i % 8] = Plan::piece(strip.words[i % 8], i / 8); });
      for_constants<GROUPS>([&](auto group) INLINED {
        if constexpr (SUMS_BLOCKS) {
          multipliers[group] = in_both_halves(strip.multipliers[group]);
        } else {
          scales[group] = strip.scales[group];
        }
        if constexpr (Tile::HAS_MIN) offsets[group] = strip.offsets[group];
      });
    }
  };

  // For T planes and V vectors of rows. Each stage is done for all of them before the next, or
  // instructions that wait for the one before fill the CPU's scheduler.
  template <int T, int V, class Stage>
  static INLINE void for_all(const Stage& stage) {
    UNROLL for (int i = 0; i < T * V; i++) stage(i / V, i % V);
  }

  // Adds one chain of words of one piece to `dots`.
  template <int PIECE, int CHAIN, int T, int V>
  static INLINE void add_chain(const Operands* strips, const Plane* const (&x)[T], Ints (&dots)[T][V]) {
    constexpr bool HAS_START = PIECE == 0 && Plan::OFFSET;
    Word chains[T][V];
    for_all<T, V>([&](int t, int v) INLINED { chains[t][v] = HAS_START ? broadcast(&x[t]->starts[CHAIN]) : Word{}; });
    UNROLL for (int word = CHAIN * Plan::CHAIN; word < (CHAIN + 1) * Plan::CHAIN; word++) {
      Word codes[V];
      UNROLL for (int v = 0; v < V; v++) codes[v] = strips[v].pieces[PIECE][word];
      UNROLL for (int t = 0; t < T; t++) add_dots(chains[t], codes, broadcast(x[t]->values + 4 * word));
    }
    for_all<T, V>([&](int t, int v) INLINED {
      Shorts factor = Plan::weight_of_piece(PIECE) - Shorts{};
      if constexpr (SUMS_BLOCKS) factor *= strips[v].multipliers[CHAIN * GROUPS / CHAINS];
      dots[t][v] = computed_here(dots[t][v] + widen_sums(chains[t][v], factor));
    });
  }

  // Adds the products with the codes to `sums`.
  template <int T, int V>
  static INLINE void add_codes(const Operands* strips, const Plane* const (&x)[T], Real (&sums)[T][V]) {
    // Groups whose dot products are added up as integers.
    constexpr int TERMS = SUMS_BLOCKS ? 1 : GROUPS, TERM_CHAINS = CHAINS / TERMS;
    Real products[T][V];
    for_constants<TERMS>([&](auto term) INLINED {
      Ints dots[T][V];
      clear(dots);
      for_constants<Plan::PIECES * TERM_CHAINS>([&](auto i) INLINED {
        add_chain<i / TERM_CHAINS, decltype(term){} * TERM_CHAINS + i % TERM_CHAINS>(strips, x, dots);
      });
      Real converted[T][V];
      for_all<T, V>([&](int t, int v) INLINED { converted[t][v] = computed_here(to_real(dots[t][v])); });
      for_all<T, V>([&](int t, int v) INLINED {
        Real product = converted[t][v];
        if constexpr (!SUMS_BLOCKS) {
          const Real scale = strips[v].scales[term];
          product = term == 0 ? product * scale : multiply_add(product, scale, products[t][v]);
        }
        products[t][v] = computed_here(product);
      });
    });
    for_all<T, V>([&](int t, int v) INLINED { sums[t][v] = multiply_add(products[t][v], splat(x[t]->step), sums[t][v]); });
  }

  // Adds the products with the groups' offsets to `sums`.
  template <int T, int V>
  static INLINE void add_offsets(const Operands* strips, const Plane* const (&x)[T], Real (&sums)[T][V]) {
    for_constants<Tile::HAS_MIN ? GROUPS : 0>([&](auto group) INLINED {
      for_all<T, V>([&](int t, int v) INLINED {
        sums[t][v] = multiply_add(strips[v].offsets[group], splat(x[t]->sums[group]), sums[t][v]);
      });
    });
  }
};
