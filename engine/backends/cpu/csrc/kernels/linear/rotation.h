// Rotates inputs and rounds them to int8, as rotation.py does to weights.
#pragma once

#include "../convert.h"
#include "../hadamard.h"

namespace kvrelay::KVRELAY_BUILD {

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
inline void quantize_rotated_row(const float* x, long count, float* to) {
  for (long start = 0; start < count; start += kRotatedGroup) {
    int8_t* codes = reinterpret_cast<int8_t*>(to) + start;
    to[count / 4 + start / kRotatedGroup] =
        quantize_group<kRotatedGroup / (16 * kLanes)>(x + start, codes);
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
