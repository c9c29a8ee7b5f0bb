// The product of a strip of decoded codes with rounded activations, in integers. Each lane is a row
// and the activations are broadcast, so nothing is ever summed across lanes.

#include "rounding.h"
#include "tile.h"

// IS_PAIRED chooses Winograd's inner product.
template <class Tile, int PLANES, bool IS_PAIRED = false>
struct StripProduct {
  using Plan = typename Rounded<Tile, PLANES>::Plan;
  using Pairs = typename Rounded<Tile, PLANES>::Pairs;
  using Plane = typename Rounded<Tile, PLANES>::Plane;
  static constexpr int GROUPS = 32 / Tile::GROUP, CHAINS = 8 / Plan::CHAIN;
  // The instruction that widens 16-bit sums can apply a group's multiplier for free. A block's
  // products are then summed apart, and multiplied by its factor at the end.
  static constexpr bool SUMS_BLOCKS = HAS_NARROW_SUMS && !Plan::IS_WIDENED && Tile::HAS_WHOLE_MULTIPLIERS;

  // A strip of one vector of rows, as add_dots takes it.
  struct Operands {
    Word pieces[Plan::PIECES][8], paired_start[IS_PAIRED];
    Shorts multipliers[SUMS_BLOCKS ? GROUPS : 0];
    Real scales[SUMS_BLOCKS ? 0 : GROUPS], mins[Tile::HAS_MIN ? GROUPS : 0];

    template <bool IS_PANEL>
    INLINE void take(const typename Tile::Strip& strip) {
      for_constants<8 * Plan::PIECES>([&](auto i) INLINED {
        Word codes = strip.words[i % 8];
        // Two words become 8 columns of the first two rows, and 8 of the last two.
        if constexpr (IS_PANEL && HAS_MATRIX_DOTS) {
          constexpr int ROW = i % 2 * 2;
          codes = shuffle<within_fours<ROW, ROW + 4, ROW + 1, ROW + 5>>(strip.words[i & 6], strip.words[i | 1]);
        }
        pieces[i / 8][i % 8] = Plan::piece(codes, i / 8);
      });
      if constexpr (IS_PAIRED) paired_start[0] = Pairs::offset_codes(pieces[0]);
      for_constants<GROUPS>([&](auto group) INLINED {
        if constexpr (SUMS_BLOCKS) {
          multipliers[group] = in_both_halves(strip.multipliers[group]);
        } else {
          scales[group] = strip.scales[group];
        }
        if constexpr (Tile::HAS_MIN) mins[group] = strip.mins[group];
      });
    }
  };

  // For T planes and V vectors of rows. Each stage is done for all of them before the next, or
  // instructions that wait for the one before fill the CPU's scheduler.
  template <int T, int V, class Stage>
  static INLINE void for_all(const Stage& stage) {
    UNROLL for (int i = 0; i < T * V; i++) stage(i / V, i % V);
  }

  static INLINE Word start_of(const Plane& plane, int chain) {
    return Plan::OFFSET ? broadcast(&plane.starts[chain]) : Word{};
  }

  template <int T, int V>
  static INLINE void add_word(const Operands* strips, const Plane* const (&x)[T], int word, Word (&sums)[T][V]) {
    Word codes[V];
    UNROLL for (int v = 0; v < V; v++) codes[v] = strips[v].pieces[0][word];
    UNROLL for (int t = 0; t < T; t++) add_dots(sums[t], codes, broadcast(x[t]->values + 4 * word));
  }

  // Adds one chain of words to `dots`.
  template <int CHAIN, int T, int V>
  static INLINE void add_chain(const Operands* strips, const Plane* const (&x)[T], Ints (&dots)[T][V]) {
    Word chains[T][V];
    for_all<T, V>([&](int t, int v) INLINED { chains[t][v] = start_of(*x[t], CHAIN); });
    UNROLL for (int word = 0; word < Plan::CHAIN; word++) add_word(strips, x, CHAIN * Plan::CHAIN + word, chains);
    for_all<T, V>([&](int t, int v) INLINED {
      Shorts factor = 1 - Shorts{};
      if constexpr (SUMS_BLOCKS) factor = strips[v].multipliers[CHAIN * GROUPS / CHAINS];
      dots[t][v] = computed_here(dots[t][v] + widen_sums(chains[t][v], factor));
    });
  }

  // The same with Arm's matrix instruction, which takes 8 columns of two tokens and of two rows. A
  // panel's words are paired for it.
  template <int CHAIN, int T, int V>
  static INLINE void add_chain_by_pairs(const Operands* strips, const Plane* const (&x)[T], Ints (&dots)[T][V]) {
    UNROLL for (int first = 0; first < T; first += 2) {
      const int second = min(first + 1, T - 1);
      // For each two rows: the first token's sums, and then the second's.
      Ints squares[V][2];
      clear(squares);
      UNROLL for (int word = CHAIN * Plan::CHAIN; word < (CHAIN + 1) * Plan::CHAIN; word += 2) {
        const auto eight_of = [&](int t) INLINED { return load<i64>(x[t]->values + 4 * word); };
        const Word tokens = Word(Vector<i64, LANES / 2>{eight_of(first), eight_of(second)});
        for_all<V, 2>([&](int v, int half) INLINED {
          squares[v][half] = add_matrix_dots(squares[v][half], tokens, strips[v].pieces[0][word + half]);
        });
      }
      UNROLL for (int t = first; t <= second; t++) {
        UNROLL for (int v = 0; v < V; v++) {
          const Word own = pairs_of(Word(squares[v][0]), Word(squares[v][1]), t - first);
          dots[t][v] += Ints(start_of(*x[t], CHAIN) + own);
        }
      }
    }
  }

  // The unpaired words go between the pairs, so that the adders and the multipliers are busy together.
  template <int T, int V>
  static INLINE void winograd_dots(const Operands* strips, const Plane* const (&x)[T], Ints (&dots)[T][V]) {
    Word sums[T][V];
    for_all<T, V>([&](int t, int v) INLINED {
      sums[t][v] = computed_here(strips[v].paired_start[0] + broadcast(x[t]->paired_start));
    });
    UNROLL for (int pair = 0; pair < Pairs::PAIRS; pair++) {
      if (pair > 0) {
        add_word(strips, x, 4 * pair - 1, sums);
        for_all<T, V>([&](int t, int v) INLINED { sums[t][v] = computed_here(sums[t][v]); });
      }
      Word a[V], b[V];
      UNROLL for (int v = 0; v < V; v++) {
        a[v] = computed_here(strips[v].pieces[0][pair]);
        b[v] = computed_here(strips[v].pieces[0][pair + 4]);
      }
      for_all<T, V>([&](int t, int v) INLINED {
        const i8* values = x[t]->values + 4 * pair;
        Pairs::add_pair(sums[t][v], a[v], b[v], broadcast(values), broadcast(values + 16));
      });
    }
    for_all<T, V>([&](int t, int v) INLINED { dots[t][v] = Ints(sums[t][v]); });
  }

  template <int T, int V>
  static INLINE void widened_dots(const Operands* strips, const Plane* const (&x)[T], Ints (&dots)[T][V]) {
    for_all<T, V>([&](int t, int v) INLINED { dots[t][v] = Ints(start_of(*x[t], 0)); });
    for_all<8, 2>([&](int word, int piece) INLINED {
      Shorts codes[V];
      UNROLL for (int v = 0; v < V; v++) codes[v] = Shorts(strips[v].pieces[piece][word]);
      UNROLL for (int t = 0; t < T; t++) {
        const Shorts two = Shorts(broadcast(x[t]->values + 32 * piece + 4 * word));
        Ints products[V];
        UNROLL for (int v = 0; v < V; v++) products[v] = computed_here(multiply_halves(codes[v], two));
        UNROLL for (int v = 0; v < V; v++) dots[t][v] = computed_here(dots[t][v] + products[v]);
      }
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
      if constexpr (Plan::IS_WIDENED) {
        widened_dots(strips, x, dots);
      } else if constexpr (IS_PAIRED) {
        winograd_dots(strips, x, dots);
      } else {
        clear(dots);
        for_constants<TERM_CHAINS>([&](auto i) INLINED {
          constexpr int CHAIN = decltype(term){} * TERM_CHAINS + i;
          if constexpr (HAS_MATRIX_DOTS && V > 1) {
            add_chain_by_pairs<CHAIN>(strips, x, dots);
          } else {
            add_chain<CHAIN>(strips, x, dots);
          }
        });
      }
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
    for_all<T, V>([&](int t, int v) INLINED {
      sums[t][v] = multiply_add(products[t][v], splat(x[t]->step), sums[t][v]);
    });
  }

  // Subtracts the products with the groups' mins from `sums`.
  template <int T, int V>
  static INLINE void subtract_mins(const Operands* strips, const Plane* const (&x)[T], Real (&sums)[T][V]) {
    for_constants<Tile::HAS_MIN ? GROUPS : 0>([&](auto group) INLINED {
      for_all<T, V>([&](int t, int v) INLINED {
        sums[t][v] = multiply_add(strips[v].mins[group], splat(x[t]->negated_sums[group]), sums[t][v]);
      });
    });
  }
};
