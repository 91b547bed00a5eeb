// The matrix product over rotated int8 weights, on integer tiles. rotation.py describes the format.
//
// Inputs are rotated and rounded in the same groups as the weights. Over one group,
//   sum(w * x) = scale_w * scale_x * sum(code_w * code_x).
#pragma once

#include "tiles.h"

namespace kvrelay::KVRELAY_BUILD {

// The Hadamard transform of one vector's lanes, unscaled.
template <int distance = 1>
INLINE F32 rotate_lanes(F32 x) {
  const F32 signs = (lane_numbers() & distance) != 0 ? splat(-1) : splat(1);
  x = x * signs + shuffle<[](int i) { return i ^ distance; }>(x, x);
  if constexpr (2 * distance < kLanes) return rotate_lanes<2 * distance>(x);
  return x;
}

// The same among `count` vectors, lane by lane.
template <int count>
INLINE void rotate_vectors(F32 (&x)[count]) {
  UNROLL for (int distance = 1; distance < count; distance *= 2) {
    UNROLL for (int i = 0; i < count; i++) {
      if (i & distance) continue;
      const F32 a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// Rotates a group of `runs` runs of 16 vectors, rounds it into `codes`, and returns its scale.
template <int runs>
float quantize_group(const float* x, int8_t* codes) {
  constexpr int kVectors = 16;
  F32 rotated[runs][kVectors], largest{};
  for (int run = 0; run < runs; run++) {
    F32 values[kVectors];
    UNROLL for (int i = 0; i < kVectors; i++) {
      values[i] = rotate_lanes(load(x + (run * kVectors + i) * kLanes));
    }
    rotate_vectors(values);
    UNROLL for (int i = 0; i < kVectors; i++) rotated[run][i] = values[i];
  }
  for (int i = 0; i < kVectors; i++) {
    F32 values[runs], top{};
    UNROLL for (int run = 0; run < runs; run++) values[run] = rotated[run][i];
    rotate_vectors(values);
    UNROLL for (int run = 0; run < runs; run++) {
      rotated[run][i] = values[run];
      top = max(top, (F32)((U32)values[run] & 0x7fffffff));
    }
    largest = max(largest, top);
  }
  const float scale = std::max(max_of(largest), 1e-30f) / 127;
  for (int i = 0; i < runs * kVectors; i++) {
    const F32 shifted = rotated[i / kVectors][i % kVectors] * (1 / scale) + kRounder;
    store_low_bytes(codes + i * kLanes, (I32)shifted);
  }
  return scale / __builtin_sqrtf(runs * kVectors * kLanes);
}

// Writes all of a row's codes, and then a scale for each group.
template <long group = kWidestGroup>
void quantize_rotated_row(const float* x, long count, float* to) {
  if constexpr (group > 16 * kLanes) {
    if (count % group) return quantize_rotated_row<group / 2>(x, count, to);
  }
  for (long start = 0; start < count; start += group) {
    int8_t* codes = reinterpret_cast<int8_t*>(to) + start;
    to[count / 4 + start / group] = quantize_group<group / (16 * kLanes)>(x + start, codes);
  }
}

// C[rows, strip] = X[rows, :] * B[:, strip], where X's rows are as quantize_rotated_row left them.
inline void multiply_rotated(Tiles& tiles, Rows x, Strip<const Line> b, Strip<Line> c) {
  constexpr long kHeight = 2 * kTileHeight;
  const long lines = rotated_group(x.width) / 4, groups = x.width / 4 / lines;
  Line dot_lines[2 * kHeight];
  const Strip<Line> dots{dot_lines, kHeight};
  Prefetcher prefetcher(b, groups * (1 + lines), x.count);
  for (long row = 0; row < x.count; row += kHeight) {
    const long rows = std::min(kHeight, x.count - row);
    for (long g = 0; g < groups; g++) {
      const Strip<const Line> group{b.line(g * (1 + lines), 0), b.panel_stride};
      const Strip<const Line> codes{group.lines + 1, b.panel_stride};
      const Product product{x[row] + g * lines, x.stride, codes, dots, rows, lines, false};
      multiply<int8_t>(tiles, product, prefetcher);
      for (long r = 0; r < rows; r++) {
        const float input_scale = x[row + r][x.width / 4 + g];
        UNROLL for (int i = 0; i < kStripColumns; i += kLanes) {
          const F32 term = to_float(read<I32>(dots.at(r, i))) * load(group.at(0, i)) * input_scale;
          store(c.at(row + r, i), g ? load(c.at(row + r, i)) + term : term);
        }
      }
    }
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
