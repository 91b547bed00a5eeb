// The units that multiply matrices, behind one interface, so that a kernel is written once for all.
//
// An engine takes operands of type Element, kPerWord to a 32-bit word, and sums over a multiple of
// kDepth of them. `words` makes a line of B from the float32 values of kPerWord rows. Make one
// engine for each task: it holds the thread's tile registers.
#pragma once

#include "multiply.h"
#include "tiles.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr bool kHasBf16 = KVRELAY_BF16, kHasTiles = KVRELAY_TILES;

struct FloatEngine {
  using Element = float;
  static constexpr int kPerWord = 1, kDepth = 1;
  INLINE static F32 words(const F32 (&rows)[1]) { return rows[0]; }
  void run(const Product& p) { multiply<Fma<Float32Weights>, false>(p); }
};

struct Bf16Engine {
  using Element = Bf16;
  static constexpr int kPerWord = 2, kDepth = 2 * kTileHeight;
  INLINE static F32 words(const F32 (&rows)[2]) { return pair_bf16(rows[0], rows[1]); }
#if KVRELAY_TILES
  void run(const Product& p) {
    multiply<Bf16>(tiles, p, [](long) {});
  }
  Tiles tiles;
#else
  void run(const Product& p) { multiply<PairDot, false>(p); }
#endif
};

}  // namespace kvrelay::KVRELAY_BUILD
