// The matrix product under both linear and prefill attention, on vector registers.
//
// Elements of A are broadcast, and B and C lie along the lanes, so nothing is summed across lanes.
#pragma once

#include "formats.h"

namespace kvrelay::KVRELAY_BUILD {

// A strip of kStripColumns columns, as two panels.
template <class L>
struct Strip {
  L* lines;
  long panel_stride;
  INLINE L* line(long row, int column) const {
    return lines + column / kPanelColumns * panel_stride + row;
  }
  INLINE auto* at(long row, int column) const {
    return line(row, column)->words + column % kPanelColumns;
  }
  INLINE Strip from(long row) const { return {lines + row, panel_stride}; }
};

// C[rows, strip] = A[rows, :] * B[lines, strip], added to C if `accumulate`.
struct Product {
  const float* a;  // 32-bit words: a float, or two bfloat16
  long a_stride;
  Strip<const Line> b;
  Strip<Line> c;
  long rows, lines;
  bool accumulate;
};

// How far ahead to prefetch. A taller tile is not bound by memory, and can build up a lead.
constexpr int prefetch_lines(int rows) { return rows > 2 ? 64 : 16; }
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// A register tile is one panel or two vectors wide, and as tall as the registers allow.
constexpr int kTileVectors = std::max(2, kPanelColumns / kLanes);
constexpr int kTileRows = kLanes == 16 ? 8 : kRegisters * 3 / 4 / kTileVectors;

// A short tile takes the whole strip, to have enough sums in flight.
constexpr int tile_vectors(int rows) {
  return rows * kStripColumns / kLanes <= kRegisters / 2 ? kStripColumns / kLanes : kTileVectors;
}

// Calls body(first row, row count as a constant) for even tiles of at most `most` rows.
template <int most, class Body>
INLINE void for_row_tiles(long rows, const Body& body) {
  for (long row = 0; row < rows;) {
    const long left = rows - row;
    const long count = left >= 4 * most ? most : ceil_div(left, ceil_div(left, most));
    with_constant<most>(count, [&](auto constant) { body(row, constant); });
    row += count;
  }
}

// Float32 arithmetic over B in any unquantised format.
template <class Weights>
struct Fma : Weights {
  INLINE static F32 add_product(F32 sum, const float* a, F32 b) {
    return multiply_add(sum, splat(*a), b);
  }
};

// A and B both hold pairs of bfloat16.
struct PairDot : Float32Weights {
  INLINE static F32 add_product(F32 sum, const float* a, F32 b) {
    const F32 pairs = (F32)(read<uint32_t>(a) + U32{});
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)b);
#else
    return sum + high_bf16(pairs) * high_bf16(b) + low_bf16(pairs) * low_bf16(b);
#endif
  }
};

// What a tile prefetches: at its line k, the bytes `start + k * step` into each of its panels.
struct Lookahead {
  long start, step;
};

// Several tiles share out the next strip, which follows this one in memory. If each strip were
// fetched by its own first tile, memory would idle through the others, and that one would wait.
INLINE Lookahead lookahead(const Product& p, long row, int rows) {
  constexpr long kLine = sizeof(Line);
  if (rows == p.rows) return {prefetch_lines(rows) * kLine, kLine};
  const long panel = p.lines * kLine;
  return {panel + panel * row / p.rows, ceil_div(kLine * rows, p.rows)};
}

template <class Dot, bool from_memory, int rows, int vectors>
[[gnu::noinline]] void multiply_tile(const Product& p, long row, int column) {
  const float* a = p.a + row * p.a_stride;
  const long a_stride = p.a_stride;
  const Strip<const Line> b{p.b.line(0, column), p.b.panel_stride};
  const Strip<Line> c{p.c.line(row, column), p.c.panel_stride};
  const bool accumulate = p.accumulate;
  const Lookahead ahead = from_memory ? lookahead(p, row, rows) : Lookahead{};
  F32 sums[rows][vectors] = {};
  for (long k = 0, lines = p.lines; k < lines; k++) {
    if constexpr (from_memory) {
      UNROLL for (int i = 0; i < vectors * kLanes; i += kPanelColumns) {
        prefetch(reinterpret_cast<const char*>(b.line(0, i)) + ahead.start + k * ahead.step);
      }
    }
    UNROLL for (int part = 0; part < Dot::kParts; part++) {
      F32 weights[vectors];
      UNROLL for (int v = 0; v < vectors; v++) {
        weights[v] = Dot::values(b.line(k, v * kLanes), v * kLanes % kPanelColumns, part);
      }
      UNROLL for (int r = 0; r < rows; r++) {
        const float* input = a + r * a_stride + k * Dot::kParts + part;
        UNROLL for (int v = 0; v < vectors; v++) {
          sums[r][v] = Dot::add_product(sums[r][v], input, weights[v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      float* to = c.at(r, v * kLanes);
      store(to, accumulate ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

// For a product whose caller waits for all of C.
struct AtTheEnd {
  void operator()(Range) const {}
};

// `from_memory` says that B is not in cache yet. It calls done(rows) as rows of C are complete.
template <class Dot, bool from_memory, class Done = AtTheEnd>
void multiply(const Product& p, const Done& done = {}) {
  for_row_tiles<kTileRows>(p.rows, [&](long row, auto rows) {
    constexpr int vectors = tile_vectors(rows);
    for (int column = 0; column < kStripColumns; column += vectors * kLanes) {
      multiply_tile<Dot, from_memory, rows, vectors>(p, row, column);
    }
    done(Range{row, row + rows});
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
