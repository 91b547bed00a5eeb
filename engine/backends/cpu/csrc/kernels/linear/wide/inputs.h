// Rounds a row of floats into the form that a Dot takes.
#pragma once

#include "dots.h"
#include "rotation.h"

namespace kvrelay::KVRELAY_BUILD {

// Squares are summed in float32, so inputs must lie between about 1e-15 and 1e18 in norm.
constexpr float kSmallestScale = 1e-30f;

// The larger of two sizes. It compares their bits, so that a NaN wins and reaches the result.
INLINE F32 larger(F32 a, F32 b) { return (F32)((U32)a > (U32)b ? (U32)a : (U32)b); }
INLINE float largest_of(F32 sizes) {
  return std::max(reduce(sizes, [](F32 a, F32 b) { return larger(a, b); }), kSmallestScale);
}

template <int distance>
INLINE F32 swap_lanes(F32 x) {
  return shuffle<[](int i) { return i ^ distance; }>(x, x);
}

// The step that takes the largest of a group to 127.
inline float byte_step(const F32* x, long size) {
  F32 largest{};
  for (long i = 0; i < size / kLanes; i++) largest = larger(largest, abs(x[i]));
  return largest_of(largest) / 127;
}

// Rounds a run's values, times `inverse`, into its codes. Returns those, summed lane by lane.
template <class Run>
INLINE F32 round_run(const F32* x, F32 inverse, Run& run) {
  F32 sums{};
  UNROLL for (size_t i = 0; i < sizeof run.codes; i += kLanes) {
    const F32 shifted = x[i / kLanes] * inverse + kRounder;
    store_low_bytes(run.codes + i, (I32)shifted);
    sums += shifted - kRounder;
  }
  return sums;
}

template <class Dot>
constexpr int kRunVectors = sizeof(Dot::Run::codes) / kLanes;

inline void round_group(const F32* x, long size, float factor, WideInputs<QuadDot>& to) {
  const float step = byte_step(x, size);
  F32 sums{};
  for (long i = 0, r = 0; i < size / kLanes; i += kRunVectors<QuadDot>) {
    sums += round_run(x + i, splat(1 / step), to.runs[r++]);
  }
  to.scale = step * factor;
  to.offset = -kByteBias * sum_of(sums) * to.scale;
}

// Combines the lanes that meet in one 16-bit sum, and leaves the result in all of them. Those are
// the first two of every four lanes, or the last two.
template <class Combine>
INLINE F32 over_halves(F32 x, Combine combine) {
  x = combine(x, swap_lanes<1>(x));
  if constexpr (kLanes > 4) x = combine(x, swap_lanes<4>(x));
  if constexpr (kLanes > 8) x = combine(x, swap_lanes<8>(x));
  return x;
}
INLINE F32 half_sums(F32 x) {
  return over_halves(x, [](F32 a, F32 b) { return a + b; });
}

inline void round_group(const F32* x, long size, float factor, WideInputs<NibbleDot>& to) {
  const float step = byte_step(x, size);
  for (long i = 0, r = 0; i < size / kLanes; i += kRunVectors<NibbleDot>, r++) {
    const I32 sums = (I32)(half_sums(round_run(x + i, splat(1 / step), to.runs[r])) + kRounder);
    to.runs[r].sums[0] = sums[0];
    to.runs[r].sums[1] = sums[2];
  }
  to.scale = step * factor;
  to.offset = 0;
}

// What is known of an octet of weights bounds its sum. `step` gives the finest step of the inputs
// with which that fits 16 bits, from their `term`s. It leaves room for the rounding.
struct LimitedNorms {  // as rotated weights have
  INLINE static F32 term(F32 x) { return x * x; }
  INLINE static F32 step(F32 sums) {
    UNROLL for (int i = 0; i < kLanes; i++) sums[i] = __builtin_sqrtf(sums[i]);
    return sums * (1.f / (INT16_MAX / kOctetNorm - 1));
  }
};
struct AnyBytes {
  INLINE static F32 term(F32 x) { return abs(x); }
  INLINE static F32 step(F32 sums) { return sums * (1.f / (INT16_MAX / kByteBias - 4)); }
};

// The finest step with which each octet of a run can be rounded for OctetDot. Two neighbours must
// also sum to at most 128, so that their products with any bytes fit 16 bits.
template <class Bound>
INLINE F32 finest_steps(const F32* run) {
  constexpr float kPairLimit = 127;
  F32 terms{}, largest{};
  UNROLL for (int i = 0; i < kRunVectors<OctetDot>; i++) {
    terms += Bound::term(run[i]);
    largest = max(largest, max(abs(run[i]), abs(run[i] + swap_lanes<1>(run[i]))));
  }
  largest = over_halves(largest, [](F32 a, F32 b) { return max(a, b); });
  return max(largest * (1 / kPairLimit), Bound::step(half_sums(terms)));
}

// Gives each octet of a run the next whole number of units above its finest step. Returns the
// rounded inputs, in units and summed lane by lane.
INLINE F32 round_octets(const F32* x, F32 steps, float unit, OctetDot::Run& run) {
  const I32 units = (I32)(steps * (1 / unit) + (kRounder + 1)) & 0xffff;
  const F32 sums = round_run(x, 1 / (unit * to_float(units)), run);
  const I32 starts = (I32)(half_sums(sums) * -kByteBias + kRounder);
  UNROLL for (int octet = 0; octet < 2; octet++) {
    run.starts[octet] = starts[2 * octet];
    run.multipliers[octet] = units[2 * octet];
  }
  return sums * to_float(units);
}

template <class Bound = LimitedNorms>
void round_group(const F32* x, long size, float factor, WideInputs<OctetDot>& to) {
  constexpr int kMostUnits = 1024;  // so that a group's 32 octets sum within 32 bits
  constexpr int kVectors = kRunVectors<OctetDot>;
  const long runs = size / (kVectors * kLanes);
  F32 steps[kWideVectors / kVectors], coarsest{};
  for (long r = 0; r < runs; r++) {
    steps[r] = finest_steps<Bound>(x + r * kVectors);
    coarsest = larger(coarsest, steps[r]);
  }
  const float unit = largest_of(coarsest) / kMostUnits;
  for (long r = 0; r < runs; r++) round_octets(x + r * kVectors, steps[r], unit, to.runs[r]);
  to.scale = unit * factor;
  to.offset = 0;
}

// Scales, rotates and rounds a row for rotated weights.
template <class Dot>
void round_row(const Weight& weight, const float* x, WideInputs<Dot>* to) {
  const float* scales = weight.input_scales();
  for (long start = 0; start < weight.inputs; start += kWideGroup) {
    const long size = rotated_size(weight, start);
    F32 group[kWideVectors];
    for (long i = start; i < start + size; i += kLanes) {
      group[(i - start) / kLanes] = load(x + i, weight.inputs - i) * load(scales + i);
    }
    const float factor = rotate_group(group, size);
    round_group(group, size, factor, *to++);
  }
}

// Rounds a row to words. They are fine enough to need no rotation.
inline void round_row(const Weight& weight, const float* x, WideInputs<WordDot>* to) {
  for (long start = 0; start < weight.inputs; start += kWideGroup, to++) {
    const long count = std::min<long>(kWideGroup, weight.inputs - start);
    const float* group = x + start;
    F32 squares{};
    for (long i = 0; i < count; i += kLanes) {
      squares += load(group + i, count - i) * load(group + i, count - i);
    }
    to->scale = __builtin_sqrtf(sum_of(squares) + kSmallestScale) / WordDot::kNorm;
    to->offset = 0;
    const float inverse = 1 / to->scale;
    for (long i = 0; i < round_up(count, WordDot::kBlockInputs); i += kLanes) {
      const F32 shifted = load(group + i, count - i) * inverse + kRounder;
      write(reinterpret_cast<int16_t*>(to->runs) + i,
            __builtin_convertvector((U32)shifted, Halves));
    }
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
