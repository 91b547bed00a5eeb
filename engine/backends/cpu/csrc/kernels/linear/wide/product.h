// The wide product on vector registers.
#pragma once

#include "../task.h"
#include "weights.h"

namespace kvrelay::KVRELAY_BUILD {

// C[rows, strip] += X[rows, blocks] * B[blocks, strip]. A row of X is some WideInputs.
struct WideProduct {
  Rows x;
  Strip<const Line> b;
  Strip<Line> c;
  long blocks;
  // The weights to prefetch meanwhile, and how many lines of each of their panels.
  Strip<const Line> next;
  long next_lines;
  bool accumulate = true;  // otherwise C is set
};

// Where a tile prefetches next, and how far it moves on each time, in bytes.
struct Fetch {
  const char* at;
  long panel_stride, step;
};

// Hides where a pointer came from. Otherwise GCC keeps every offset from it on the stack.
template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class Weights, int fetches, int rows, int vectors, class Dot>
INLINE void add_block(Dot (&dots)[rows][vectors], const typename Dot::Run* (&runs)[rows],
                      Strip<const Line> b, Fetch& fetch) {
  constexpr int kRunWords = WideInputs<Dot>::kRunWords;
  UNROLL for (int k = 0; k < kBlockWords; k++) {
    if (k * fetches % kBlockWords < fetches) {
      prefetch(fetch.at);
      if (vectors * kLanes > kPanelColumns) prefetch(fetch.at + fetch.panel_stride);
      fetch.at += fetch.step;
    }
    U32 words[vectors];
    UNROLL for (int v = 0; v < vectors; v++) {
      words[v] = Weights::word(b.line(0, v * kLanes), v * kLanes % kPanelColumns, k);
    }
    UNROLL for (int r = 0; r < rows; r++) {
      const auto& run = runs[r][k / kRunWords];
      const U32 inputs = splat_word(reinterpret_cast<const uint32_t*>(run.codes) + k % kRunWords);
      UNROLL for (int v = 0; v < vectors; v++) {
        if (k % kRunWords == 0) dots[r][v].begin(run);
        dots[r][v].add(words[v], inputs);
        if (k % kRunWords < kRunWords - 1) continue;
        if constexpr (std::is_same_v<Dot, NibbleDot>) {
          dots[r][v].end(run,
                         Weights::levels(b.line(0, v * kLanes), v * kLanes % kPanelColumns, k));
        } else {
          dots[r][v].end(run);
        }
      }
    }
  }
}

// It prefetches `fetches` times in each block.
template <class Weights, int fetches, int rows, int vectors>
[[gnu::noinline]] void wide_tile(const WideProduct& p, long row, int column, Fetch fetch) {
  using Dot = typename Weights::Dot;
  using Inputs = WideInputs<Dot>;
  Strip<const Line> b{p.b.line(0, column), p.b.panel_stride};
  const Strip<Line> c{p.c.line(row, column), p.c.panel_stride};
  for (long group = 0, left = p.blocks; left > 0; group++, left -= Inputs::kBlocks) {
    auto inputs = [&](int r) -> auto& {
      return reinterpret_cast<const Inputs*>(p.x[row + r])[group];
    };
    const Strip<const Line> scales{b.lines++, b.panel_stride};
    Dot dots[rows][vectors] = {};
    const typename Dot::Run* runs[rows];
    UNROLL for (int r = 0; r < rows; r++) runs[r] = inputs(r).runs;
    _Pragma("GCC unroll 1") for (long block = std::min<long>(left, Inputs::kBlocks); block > 0;
                                 block--) {
      add_block<Weights, fetches>(dots, runs, b, fetch);
      b.lines = opaque(b.lines + Weights::kBlockLines);
      UNROLL for (int r = 0; r < rows; r++) runs[r] = opaque(runs[r] + Inputs::kBlockRuns);
    }
    const bool adds = p.accumulate || group > 0;
    UNROLL for (int r = 0; r < rows; r++) {
      const float scale = inputs(r).scale, offset = inputs(r).offset;
      UNROLL for (int v = 0; v < vectors; v++) {
        const F32 product = to_float(dots[r][v].total) * scale + offset;
        float* sum = c.at(r, v * kLanes);
        store(sum, multiply_add(adds ? load(sum) : F32{}, product, load(scales.at(0, v * kLanes))));
      }
    }
  }
}

// The tiles share out the next weights. If the first fetched them all, it would wait for memory,
// and memory would idle through the others.
template <class Weights, int fetches, class Done = AtTheEnd>
void multiply_wide(const WideProduct& p, const Done& done = {}) {
  constexpr int kRows = Weights::Dot::kMostRows;
  constexpr long kLine = sizeof(Line);
  const long share = ceil_div(p.next_lines * kLine, ceil_div(p.x.count, kRows));
  const long step = ceil_div(share, p.blocks * fetches);
  long fetched = 0;
  for_row_tiles<kRows>(p.x.count, [&](long row, auto rows) {
    constexpr int vectors = tile_vectors(rows * kTileRows / kRows);
    for (int column = 0; column < kStripColumns; column += vectors * kLanes) {
      const char* next = reinterpret_cast<const char*>(p.next.line(0, column)) + fetched;
      const Fetch fetch{next, p.next.panel_stride * kLine, step};
      wide_tile<Weights, fetches, rows, vectors>(p, row, column, fetch);
    }
    fetched += share;
    done(Range{row, row + rows});
  });
}

template <class Dot>
struct WideMethod {
  static constexpr bool kTakesFloats = false;
  static long stride(long inputs) { return WideInputs<Dot>::stride(inputs); }
  static void prepare(const Weight& weight, const float* x, float* to) {
    round_row(weight, x, reinterpret_cast<WideInputs<Dot>*>(to));
  }
};

// For few rows, which memory limits: each strip is read from end to end, straight into registers.
template <class Weights>
struct StreamedMethod : WideMethod<typename Weights::Dot> {
  static void multiply(Block& block) {
    const long lead = block.x.count == 1 ? 16 : 32;
    const long blocks = ceil_div(block.x.width, kRotatedBlock);
    const long lines = ceil_div(block.x.width, kWideGroup) + blocks * Weights::kBlockLines;
    // Several tiles fetch the next strip, which follows in memory. One alone fetches just ahead.
    const long ahead = block.x.count > Weights::Dot::kMostRows ? lines : lead;
    for (long s = block.strips.begin; s < block.strips.end; s++) {
      const Strip<const Line> b = block.weights(s);
      multiply_wide<Weights, Weights::kBlockLines>(
          {block.x, b, block.sums(s), blocks, b.from(ahead), lines, false},
          [&](Range rows) { block.finish_tile(s, rows); });
    }
  }
};

// For many rows: a piece of a strip is widened once, and stays in L1 for all of them.
template <class Weights, class Dot = typename Weights::Dot>
struct PieceMethod : WideMethod<Dot> {
  using Inputs = WideInputs<Dot>;
  static constexpr long kBlocks = 8, kGroups = kBlocks / Inputs::kBlocks;
  static constexpr long kLines = kGroups * Weights::kGroupLines;

  static void multiply(Block& block) {
    Piece<Weights, kGroups> piece;
    const long blocks = ceil_div(block.x.width, Dot::kBlockInputs);
    const long pieces = ceil_div(blocks, kBlocks);
    const Range strips = block.strips;
    auto packed = [&](long strip, long index) { return block.weights(strip).from(index * kLines); };
    auto next = [&](long strip, long index) {
      if (strip + 1 < strips.end) return packed(strip + 1, index);
      return index + 1 < pieces ? packed(strips.begin, index + 1) : packed(strips.end, 0);
    };
    Rows x = block.x;
    for (long index = 0; index < pieces; index++) {
      const long count = std::min(kBlocks, blocks - index * kBlocks);
      for (long s = strips.begin; s < strips.end; s++) {
        const Strip<const Line> b = piece.of(packed(s, index), count);
        multiply_wide<PlainWords<Dot>, 2>(
            {x, b, block.sums(s), count, next(s, index), kLines, index > 0}, [&](Range rows) {
              if (index + 1 == pieces) block.finish_tile(s, rows);
            });
      }
      x.data += kGroups * sizeof(Inputs) / sizeof(float);
    }
  }
};

}  // namespace kvrelay::KVRELAY_BUILD
