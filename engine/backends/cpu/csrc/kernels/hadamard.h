// The Hadamard transform, which spreads an outlier over a group before the group is rounded.
#pragma once

#include "vec.h"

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

}  // namespace kvrelay::KVRELAY_BUILD
