// The matrix product over the formats of code_formats.h, in integers and on their own codes.
//
// Inputs are rounded to int8 in groups of 32. Over a run of weights that share a scale,
//   sum(w * x) = scale_w * scale_x * sum(level_w * code_x) + offset_w * scale_x * sum(code_x).
#pragma once

#include "../dots.h"
#include "../multiply.h"

namespace kvrelay::KVRELAY_BUILD {

// Sums of four unsigned bytes of weights times four signed input codes, in each lane. `prepare`
// does what depends on the weights alone. The sums come out as if every byte were kBias lower.
struct ByteSums {
  static constexpr int kBias = 0;
  I32 sum;
  INLINE static U32 prepare(U32 bytes) { return bytes; }
  INLINE void begin(const int32_t& start) { sum = (I32)splat_word(&start); }
  INLINE void add(U32 w, U32 x) { sum = in_register(dot_bytes(sum, w, x)); }
  INLINE I32 total(const int32_t&) const { return sum; }
};

// Without VNNI, a whole run of small bytes is summed in 16 bits.
struct ShortSums {
  static constexpr int kBias = 0;
  I16 sum;
  INLINE static U32 prepare(U32 bytes) { return bytes; }
  INLINE void begin(const int32_t&) { sum = I16{}; }
  INLINE void add(U32 w, U32 x) { sum = in_register(sum + byte_pairs(w, x)); }
  INLINE I32 total(const int32_t& start) const {
    return dot_words((I32)splat_word(&start), sum, 1 + I16{});
  }
};

// There two products of 255 * 127 would saturate, so the weight is centred and its sign moved to x.
struct SignedSums : ByteSums {
  using I8 = int8_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kBias = 128;
  INLINE static U32 prepare(U32 bytes) { return bytes ^ 0x80808080; }
  INLINE void add(U32 w, U32 x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const U32 signed_x = (U32)_mm256_sign_epi8((__m256i)x, (__m256i)w);
#else
    const U32 signed_x = (U32)((I8)w < 0 ? -(I8)x : (I8)x);
#endif
    ByteSums::add((U32)((I8)w < 0 ? -(I8)w : (I8)w), signed_x);
  }
};

template <class Weights>
constexpr auto sums_for() {
  if constexpr (!kBytePairsSaturate) {
    return ByteSums{};
  } else if constexpr (Weights::kRun / 2 * Weights::kTop * 127 <= INT16_MAX) {
    return ShortSums{};
  } else {
    return std::conditional_t<(2 * Weights::kTop * 127 <= INT16_MAX), ByteSums, SignedSums>{};
  }
}
template <class Weights>
using SumsFor = decltype(sums_for<Weights>());

struct InputGroup {
  int8_t codes[kGroup];
  float scale, sum;   // sum is scale * sum(codes)
  int32_t starts[2];  // of the sums of the group's runs. They cancel the weights' bias.
};

template <class Weights>
void quantize_row(const float* x, long count, InputGroup* groups) {
  constexpr int kRuns = kGroup / Weights::kRun, kBias = Weights::kBias - SumsFor<Weights>::kBias;
  for (long start = 0; start < count; start += kGroup, groups++) {
    F32 values[kGroup / kLanes], largest{}, sums[kRuns] = {};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const F32 value = values[i / kLanes] = load(x + start + i, count - start - i);
      largest = max(largest, max(value, -value));
    }
    const float scale = std::max(max_of(largest), 1e-30f) / 127;
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const F32 shifted = values[i / kLanes] * (1 / scale) + kRounder;
      store_low_bytes(groups->codes + i, (I32)shifted);
      sums[i / Weights::kRun] += shifted - kRounder;
    }
    groups->sum = 0;
    UNROLL for (int run = 0; run < kRuns; run++) {
      const float sum = sum_of(sums[run]);
      groups->sum += scale * sum;
      groups->starts[run] = __builtin_isfinite(sum) ? -kBias * static_cast<int>(sum) : 0;
    }
    groups->scale = scale + 0 * groups->sum;  // a NaN among the inputs must reach the result
  }
}

// The weights that a tile prefetches, and how many bytes of each panel for each group.
struct NextWeights {
  Strip<const Line> weights;
  long step;
};

// Adds the products of one group of inputs, which is number `group` of those that start at `b`.
template <class Weights, int rows, int vectors>
INLINE void add_group(F32 (&sums)[rows][vectors], const InputGroup* x, long stride,
                      Strip<const Line> b, int group) {
  using Sums = SumsFor<Weights>;
  constexpr int kRuns = kGroup / Weights::kRun, kQuads = Weights::kRun / 4;
  static_assert(kRuns == 1 || !Weights::kHasOffsets);
  UNROLL for (int run = 0; run < kRuns; run++) {
    Sums dots[rows][vectors];
    UNROLL for (int r = 0; r < rows; r++) {
      UNROLL for (int v = 0; v < vectors; v++) dots[r][v].begin(x[r * stride].starts[run]);
    }
    UNROLL for (int quad = run * kQuads; quad < (run + 1) * kQuads; quad++) {
      U32 bytes[vectors];
      UNROLL for (int v = 0; v < vectors; v++) {
        const int column = v * kLanes;
        bytes[v] =
            Sums::prepare(Weights::bytes(b.line(0, column), column % kPanelColumns, group, quad));
      }
      UNROLL for (int r = 0; r < rows; r++) {
        const U32 inputs = splat_word(x[r * stride].codes + 4 * quad);
        UNROLL for (int v = 0; v < vectors; v++) dots[r][v].add(bytes[v], inputs);
      }
    }
    UNROLL for (int v = 0; v < vectors; v++) {
      const Line* line = b.line(0, v * kLanes);
      const F32 scale = Weights::scales(line, v * kLanes % kPanelColumns, group * kRuns + run);
      const F32 offset = Weights::offsets(line, v * kLanes % kPanelColumns, group);
      UNROLL for (int r = 0; r < rows; r++) {
        const InputGroup& input = x[r * stride];
        const F32 dot = to_float(dots[r][v].total(input.starts[run]));
        sums[r][v] = multiply_add(sums[r][v], scale * input.scale, dot);
        if constexpr (Weights::kHasOffsets) sums[r][v] += offset * input.sum;
      }
    }
  }
}

// It prefetches `fetches` times for each group.
template <class Weights, int fetches, int rows, int vectors>
[[gnu::noinline]] void integer_tile(const InputGroup* x, long groups, Strip<const Line> b,
                                    Strip<Line> c, NextWeights next) {
  constexpr unsigned long kGroups = Weights::kParts / kGroup;
  const char* fetch = reinterpret_cast<const char*>(next.weights.lines);
  F32 sums[rows][vectors] = {};
  for (long g = 0; g < groups; g++, fetch += next.step) {
    UNROLL for (int i = 0; i < vectors * kLanes; i += kPanelColumns) {
      const char* first = fetch + i / kPanelColumns * next.weights.panel_stride * sizeof(Line);
      UNROLL for (int k = 0; k < fetches; k++) prefetch(first + k * sizeof(Line));
    }
    add_group<Weights>(sums, x + g, groups, b.from(g / kGroups * Weights::kLines), g % kGroups);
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
  // A tile has an integer and a float sum for each output.
  constexpr int kRows = kLanes == 16 && Weights::kBits == 8 ? 6 : std::min(4, kTileRows);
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
