// The matrix product over the formats of code_formats.h, in integers and on their own codes.
//
// Inputs are rounded to int8 in groups of 32, as group_sums.h says. Over a run of weights that
// share a scale,
//   sum(w * x) = scale_w * scale_x * sum(level_w * code_x) + offset_w * scale_x * sum(code_x).
#pragma once

#include "../multiply.h"
#include "group_sums.h"

namespace kvrelay::KVRELAY_BUILD {

// The weights that a tile prefetches, and how many bytes of each panel for each group.
struct NextWeights {
  Strip<const Line> weights;
  long step;
};

// Adds the first term for one group of inputs, which is number `group` of those that start at `b`.
template <class Weights, int rows, int vectors>
INLINE void add_group(F32 (&sums)[rows][vectors], const InputGroup* x, long stride,
                      Strip<const Line> b, long group) {
  using Sums = SumsFor<Weights>;
  constexpr int kRuns = kGroup / Weights::kRun, kQuads = Weights::kRun / 4;
  static_assert(kRuns == 1 || !Weights::kHasOffsets);
  UNROLL for (int run = 0; run < kRuns; run++) {
    Sums dots[rows][vectors];
    UNROLL for (int r = 0; r < rows; r++) {
      UNROLL for (int v = 0; v < vectors; v++) dots[r][v].begin(x[r * stride], run);
    }
    UNROLL for (int quad = run * kQuads; quad < (run + 1) * kQuads; quad++) {
      U32 bytes[vectors];
      UNROLL for (int v = 0; v < vectors; v++) {
        const int column = v * kLanes;
        bytes[v] = Weights::bytes(b.line(0, column), column % kPanelColumns, group, quad);
      }
      UNROLL for (int r = 0; r < rows; r++) {
        const U32 inputs = splat_word(x[r * stride].codes + 4 * quad);
        UNROLL for (int v = 0; v < vectors; v++) {
          dots[r][v].add(bytes[v], inputs);
          if (quad == kQuads / 2 - 1) dots[r][v].halfway(x[r * stride]);
        }
      }
    }
    UNROLL for (int v = 0; v < vectors; v++) {
      const Line* line = b.line(0, v * kLanes);
      const F32 scale = Weights::scales(line, v * kLanes % kPanelColumns, group * kRuns + run);
      UNROLL for (int r = 0; r < rows; r++) {
        const InputGroup& input = x[r * stride];
        const F32 dot = to_float(dots[r][v].total(input));
        sums[r][v] = multiply_add(sums[r][v], scale * input.scale, dot);
      }
    }
  }
}

// Adds the second term for the `count` groups that start at `b`. In a loop of its own, its sums
// stay in registers.
template <class Weights, int rows, int vectors>
INLINE void add_offsets(F32 (&sums)[rows][vectors], const InputGroup* x, long stride,
                        Strip<const Line> b, long count) {
  constexpr float kExtraBias = SumsFor<Weights>::kBias - Weights::kBias;
  _Pragma("GCC unroll 1") for (long group = 0; group < count; group++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      const Line* line = b.line(0, v * kLanes);
      const int column = v * kLanes % kPanelColumns;
      F32 offset = Weights::offsets(line, column, group);
      if constexpr (kExtraBias != 0) offset += Weights::scales(line, column, group) * kExtraBias;
      UNROLL for (int r = 0; r < rows; r++) sums[r][v] += offset * x[r * stride + group].sum;
    }
  }
}

// It prefetches `fetches` times for each group.
template <class Weights, int fetches, int rows, int vectors>
[[gnu::noinline]] void integer_tile(const InputGroup* x, long groups, Strip<const Line> b,
                                    Strip<Line> c, NextWeights next) {
  constexpr long kGroups = Weights::kParts / kGroup;
  const char* fetch = reinterpret_cast<const char*>(next.weights.lines);
  F32 sums[rows][vectors] = {};
  for (long left = groups; left > 0; left -= kGroups, b = b.from(Weights::kLines)) {
    const long count = kGroups == 1 ? 1 : std::min(left, kGroups);
    _Pragma("GCC unroll 1") for (long g = 0; g < count; g++, fetch += next.step) {
      UNROLL for (int i = 0; i < vectors * kLanes; i += kPanelColumns) {
        const char* first = fetch + i / kPanelColumns * next.weights.panel_stride * sizeof(Line);
        UNROLL for (int k = 0; k < fetches; k++) prefetch(first + k * sizeof(Line));
      }
      add_group<Weights>(sums, x + g, groups, b, g);
    }
    if constexpr (Weights::kHasOffsets) add_offsets<Weights>(sums, x, groups, b, count);
    x += count;
  }
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++) store(c.at(r, v * kLanes), sums[r][v]);
  }
}

// C[rows, strip] = X[rows, groups] * B[groups, strip].
//
// One tile alone fetches just ahead of itself. Several share out the next strip, which follows in
// memory, so that memory is busy during all of them.
template <class Weights>
void multiply_integers(const InputGroup* x, long rows, long groups, Strip<const Line> b,
                       Strip<Line> c) {
  constexpr int kRows = SumsFor<Weights>::kMostRows;
  constexpr long kGroupBytes = Weights::kLines * sizeof(Line) * kGroup / Weights::kParts;
  constexpr int kGroupLines = ceil_div(kGroupBytes, sizeof(Line));
  const long tiles = ceil_div(rows, kRows);
  const long lines = ceil_div(groups * kGroup, Weights::kParts) * Weights::kLines;
  const long step = ceil_div(kGroupBytes, tiles);
  long ahead = tiles > 1 ? lines : prefetch_lines(rows);
  for_row_tiles<kRows>(rows, [&](long row, auto count) {
    constexpr int vectors = tile_vectors(2 * count);
    // Among many tiles, a line for each group is share enough.
    constexpr int kFew = count == kRows ? 1 : kGroupLines;
    const auto tile = step <= long{sizeof(Line)}
                          ? integer_tile<Weights, kFew, count, vectors>
                          : integer_tile<Weights, kGroupLines, count, vectors>;
    for (int column = 0; column < kStripColumns; column += vectors * kLanes) {
      tile(x + row * groups, groups, {b.line(0, column), b.panel_stride},
           {c.line(row, column), c.panel_stride}, {{b.line(ahead, column), b.panel_stride}, step});
    }
    ahead += lines / tiles;
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
