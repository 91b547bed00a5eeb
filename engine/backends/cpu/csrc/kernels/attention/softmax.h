// The running maximum under which both attention kernels take the softmax, in doublings.
#pragma once

#include "../vec.h"

namespace kvrelay::KVRELAY_BUILD {

// Weights are relative to a maximum that may lag by this many doublings, which saves most
// rescaling.
constexpr float kMaximumLag = 8;
// The first maximum. Finite, since a window can hide a whole block from a column, and inf - inf is
// NaN.
constexpr float kLowestScore = -1e30f;

}  // namespace kvrelay::KVRELAY_BUILD
