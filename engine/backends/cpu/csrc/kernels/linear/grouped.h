// The matrix product over weights with a scale and an offset for each 32 inputs, in integers.
//
// Inputs are rounded to int8 in the same groups as the weights. Over one group,
//   sum(w * x) = scale_w * scale_x * sum(code_w * code_x) + offset_w * scale_x * sum(code_x).
#pragma once

#include "../dots.h"
#include "../multiply.h"

namespace kvrelay::KVRELAY_BUILD {

struct InputGroup {
  int8_t codes[kGroup];
  float scale, sum;  // sum is scale * sum(codes)
};

inline void quantize_row(const float* x, long count, InputGroup* groups) {
  for (long start = 0; start < count; start += kGroup, groups++) {
    F32 values[kGroup / kLanes], largest{}, sum{};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const F32 value = values[i / kLanes] = load(x + start + i, count - start - i);
      largest = max(largest, max(value, -value));
    }
    const float scale = std::max(max_of(largest), 1e-30f) / 127;
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const F32 shifted = values[i / kLanes] * (1 / scale) + kRounder;
      store_low_bytes(groups->codes + i, (I32)shifted);
      sum += shifted - kRounder;
    }
    groups->scale = scale;
    groups->sum = scale * sum_of(sum);
  }
}

// Sums of four unsigned weight codes times four signed input codes, in each lane. `prepare` does
// what depends on the weights alone. The sums come out as if every code were kBias lower.
template <int bits, bool = kBytePairsSaturate>
struct GroupDot {
  static constexpr int kBias = 0;
  I32 sum;
  INLINE static U32 prepare(U32 codes) { return codes; }
  INLINE void add(U32 w, U32 x) { sum = dot_bytes(sum, w, x); }
  INLINE I32 total() const { return sum; }
};

// A whole group fits in 16 bits: 16 * 15 * 127 < 2^15.
template <>
struct GroupDot<4, true> {
  static constexpr int kBias = 0;
  I16 sum;
  INLINE static U32 prepare(U32 codes) { return codes; }
  INLINE void add(U32 w, U32 x) { sum += byte_pairs(w, x); }
  INLINE I32 total() const { return dot_words(I32{}, sum, 1 + I16{}); }
};

// Two products of 255 * 127 would saturate, so the weight is centred and its sign moved to x.
template <>
struct GroupDot<8, true> {
  using I8 = int8_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kBias = 128;
  I32 sum;
  INLINE static U32 prepare(U32 codes) { return codes ^ 0x80808080; }
  INLINE void add(U32 w, U32 x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const U32 signed_x = (U32)_mm256_sign_epi8((__m256i)x, (__m256i)w);
#else
    const U32 signed_x = (U32)((I8)w < 0 ? -(I8)x : (I8)x);
#endif
    sum = dot_bytes(sum, (U32)((I8)w < 0 ? -(I8)w : (I8)w), signed_x);
  }
  INLINE I32 total() const { return sum; }
};

template <int bits, int rows, int vectors>
void integer_tile(const InputGroup* x, long groups, Strip<const Line> b, Strip<Line> c) {
  using Weights = QuantizedWeights<bits>;
  using Dot = GroupDot<bits>;
  F32 sums[rows][vectors] = {};
  for (long g = 0; g < groups; g++, b.lines += Weights::kLines) {
    UNROLL for (int i = 0; i < vectors * kLanes; i += kPanelColumns) {
      UNROLL for (int k = 0; k < Weights::kLines; k++)
          prefetch(b.line(k + prefetch_lines(rows), i));
    }
    Dot dots[rows][vectors] = {};
    UNROLL for (int quad = 0; quad < kGroup / 4; quad++) {
      U32 codes[vectors];
      UNROLL for (int v = 0; v < vectors; v++) {
        const int column = v * kLanes;
        codes[v] = Dot::prepare(Weights::codes(b.line(0, column), column % kPanelColumns, quad));
      }
      UNROLL for (int r = 0; r < rows; r++) {
        const U32 inputs = splat_word(x[r * groups + g].codes + 4 * quad);
        UNROLL for (int v = 0; v < vectors; v++) {
          dots[r][v].add(codes[v], inputs);
          dots[r][v].sum = in_register(dots[r][v].sum);
        }
      }
    }
    UNROLL for (int v = 0; v < vectors; v++) {
      const Line* header = b.line(0, v * kLanes);
      const F32 scale = Weights::scales(header, v * kLanes % kPanelColumns);
      F32 offset = Weights::offsets(header, v * kLanes % kPanelColumns);
      if constexpr (Dot::kBias != 0) offset += float{Dot::kBias} * scale;
      UNROLL for (int r = 0; r < rows; r++) {
        const InputGroup& input = x[r * groups + g];
        sums[r][v] += scale * input.scale * to_float(dots[r][v].total());
        sums[r][v] += offset * input.sum;
      }
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++) store(c.at(r, v * kLanes), sums[r][v]);
  }
}

// C[rows, strip] = X[rows, groups] * B[groups, strip].
template <int bits>
void multiply_integers(const InputGroup* x, long rows, long groups, Strip<const Line> b,
                       Strip<Line> c) {
  for_row_tiles<std::min(4, kTileRows)>(rows, [&](long row, auto count) {
    constexpr int vectors = tile_vectors(2 * count);  // an integer and a float sum for each output
    for (int column = 0; column < kStripColumns; column += vectors * kLanes) {
      integer_tile<bits, count, vectors>(x + row * groups, groups,
                                         {b.line(0, column), b.panel_stride},
                                         {c.line(row, column), c.panel_stride});
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
