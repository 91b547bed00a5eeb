// The running maximum under which both attention kernels take the softmax, in doublings.
#pragma once

#include <math.h>

#include "../vec.h"

namespace kvrelay::KVRELAY_BUILD {

// Weights are relative to a maximum that may lag by this many doublings, which saves most
// rescaling.
constexpr float kMaximumLag = 8;
// The first maximum. Finite, since a window can hide a whole block from a column, and inf - inf is
// NaN.
constexpr float kLowestScore = -1e30f;

// What a head's sink adds to the total of the weights under `maximum`. `sinks` may be null.
INLINE float sink_weight(const float* sinks, long head, float maximum) {
  return sinks ? exp2f(sinks[head] * kLog2e - maximum) : 0;
}

}  // namespace kvrelay::KVRELAY_BUILD
