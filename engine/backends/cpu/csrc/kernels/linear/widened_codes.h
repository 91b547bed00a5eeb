// GGUF's types in the wide product, for many rows.
//
// A piece of a strip is rounded to bytes with one scale for 256 inputs, and then serves all the
// rows. A byte's step is far finer than that of a code of 4 to 6 bits. Nothing is rotated, since
// the codes are not, so inputs are rounded as they are. Nor are the weights' norms limited.
#pragma once

#include "tile_methods.h"
#include "wide/product.h"

namespace kvrelay::KVRELAY_BUILD {

template <class Weights>
struct WidenedCodes {
  using Dot = ByteDot;
  static constexpr int kGroupLines = kWideGroup / Weights::kParts * Weights::kLines;

  static void widen(const Line* from, long blocks, Line* to) {
    const int runs = blocks * Dot::kBlockInputs / kRun;
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      F32 scales[kWideGroup / kRun], offsets[kWideGroup / kRun], largest = splat(kSmallestScale);
      for (int run = 0; run < runs; run++) {
        scales[run] = Weights::scales(block_of(from, run), column, run % kBlockRuns);
        offsets[run] = Weights::offsets(block_of(from, run), column, run % kBlockRuns);
        largest = larger(largest, reach(scales[run], offsets[run]));
      }
      store(to->words + column, largest / 127);
      const F32 inverse = 127 * kOne / largest;
      for (int first = 0; first < runs; first += kGroupRuns) {
        UNROLL for (int i = 0; i < kGroupRuns; i++) {
          const int run = first + i;
          widen_run(block_of(from, first), column, first % kBlockRuns / kGroupRuns, i * kQuads,
                    scales[run] * inverse, offsets[run] * inverse, to + 1 + run * kQuads);
        }
      }
    }
  }

 private:
  static constexpr int kRun = Weights::kRun, kBlockRuns = Weights::kParts / kRun;
  static constexpr int kGroupRuns = kGroup / kRun, kQuads = kRun / 4;
  static constexpr float kOne = 256;  // in the fixed point that bytes are worked out in

  INLINE static const Line* block_of(const Line* group, unsigned run) {
    return group + run / kBlockRuns * Weights::kLines;
  }

  // The largest size that a weight of a run can have.
  INLINE static F32 reach(F32 scale, F32 offset) {
    return larger(abs(offset - scale * float{Weights::kBias}),
                  abs(offset + scale * float{Weights::kTop - Weights::kBias}));
  }

  // Rounds each lane, and puts it in both of the lane's 16-bit words.
  INLINE static U16 as_words(F32 x) {
    const U32 low = (U32)(x + kRounder) & 0xffff;
    return (U16)(low | low << 16);
  }

  // Sums wrap around on the way, but each ends within 16 bits, whose high half is the byte.
  INLINE static void widen_run(const Line* __restrict block, int column, int group, int quad,
                               F32 scale, F32 offset, Line* __restrict to) {
    const U16 step = as_words(scale);
    const U16 lowest = as_words(offset + (kByteBias + 0.5f) * kOne) - step * Weights::kBias;
    UNROLL for (int k = 0; k < kQuads; k++) {
      const U16 bytes = (U16)Weights::bytes(block, column, group, quad + k);
      const U16 evens = (bytes & 0xff) * step + lowest, odds = (bytes >> 8) * step + lowest;
      store(to[k].words + column, (F32)(evens >> 8 | (odds & 0xff00)));
    }
  }
};

template <class Dot>
void round_unrotated(const Weight& weight, const float* x, float* to) {
  auto* rounded = reinterpret_cast<WideInputs<Dot>*>(to);
  for (long start = 0; start < weight.inputs; start += kWideGroup) {
    const long size = rotated_size(weight, start);
    F32 group[kWideVectors];
    for (long i = 0; i < size; i += kLanes) {
      group[i / kLanes] = load(x + start + i, weight.inputs - start - i);
    }
    if constexpr (std::is_same_v<Dot, OctetDot>) {
      round_group<AnyBytes>(group, size, 1, *rounded++);
    } else {
      round_group(group, size, 1, *rounded++);
    }
  }
}

template <class Weights>
struct WidenedMethod : PieceMethod<WidenedCodes<Weights>> {
  static constexpr auto prepare = round_unrotated<ByteDot>;
};

// The same on AMX's tiles.
template <class Weights>
struct WidenedDot : RotatedDot<WidenedCodes<Weights>> {
  static constexpr auto prepare = round_unrotated<ByteDot>;
  static long line_of(long word) { return ceil_div(4 * word, Weights::kParts) * Weights::kLines; }
};

}  // namespace kvrelay::KVRELAY_BUILD
