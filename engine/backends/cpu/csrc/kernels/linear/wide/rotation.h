// The rotation that rotated.py gives to weights, which their inputs need too.
#pragma once

#include "../../convert.h"
#include "../../hadamard.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr int kWideVectors = kWideGroup / kLanes;

// Rotates a group of `size` values in place: as a whole, or if it is short, block by block.
// Returns the factor that would restore its length.
INLINE float rotate_group(F32 (&group)[kWideVectors], long size) {
  constexpr int kVectors = kRotatedBlock / kLanes, kBlocks = kWideGroup / kRotatedBlock;
  for (long first = 0; first < size / kLanes; first += kVectors) {
    F32 block[kVectors];
    UNROLL for (int i = 0; i < kVectors; i++) block[i] = rotate_lanes(group[first + i]);
    rotate_vectors(block);
    UNROLL for (int i = 0; i < kVectors; i++) group[first + i] = block[i];
  }
  if (size < kWideGroup) return 1 / __builtin_sqrtf(kRotatedBlock);
  for (int i = 0; i < kVectors; i++) {
    F32 across[kBlocks];
    UNROLL for (int b = 0; b < kBlocks; b++) across[b] = group[b * kVectors + i];
    rotate_vectors(across);
    UNROLL for (int b = 0; b < kBlocks; b++) group[b * kVectors + i] = across[b];
  }
  return 1 / __builtin_sqrtf(kWideGroup);
}

// The size of the group that starts at input `start`, with its padding.
inline long rotated_size(const Weight& weight, long start) {
  return std::min<long>(kWideGroup, round_up(weight.inputs, kRotatedBlock) - start);
}

}  // namespace kvrelay::KVRELAY_BUILD
