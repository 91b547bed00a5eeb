// The integer arithmetic of grouped.h, and how a group of inputs is rounded for each kind of it.
//
// Sums are one vector of sums over a run. In each lane, `add` takes four unsigned bytes of weights
// and four signed codes of inputs. The total comes out as if every byte were kBias lower.
#pragma once

#include "wide/inputs.h"

namespace kvrelay::KVRELAY_BUILD {

struct InputGroup {
  int8_t codes[kGroup];
  float scale, sum;  // sum is that of the rounded inputs
  // For each half of the group. In 16 bits, each word holds two numbers, as in OctetDot.
  int32_t starts[2];  // of the sums, which cancel the weights' bias
  int32_t multipliers[2];
};

constexpr int kGroupVectors = kGroup / kLanes;

// Joins what the two 16-bit sums of a lane need, which lie in lanes 0 and 2. See over_halves.
INLINE int32_t word_pair(I32 halves) { return (halves[0] & 0xffff) | (uint32_t)halves[2] << 16; }

// Rounds a group with one step. `start_of` takes a run's codes, summed lane by lane.
template <int run_inputs, class StartOf>
INLINE void round_evenly(const F32* x, InputGroup& to, const StartOf& start_of) {
  const float step = byte_step(x, kGroup);
  F32 sums[kGroup / run_inputs] = {}, all{};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const F32 shifted = x[i / kLanes] * (1 / step) + kRounder;
    store_low_bytes(to.codes + i, (I32)shifted);
    sums[i / run_inputs] += shifted - kRounder;
  }
  UNROLL for (int run = 0; run < kGroup / run_inputs; run++) {
    to.starts[run] = start_of(sums[run]);
    all += sums[run];
  }
  to.scale = step;
  to.sum = step * sum_of(all);
}

// With VNNI, or in portable code, products go straight into 32 bits.
template <class Weights>
struct LongSums {
  static constexpr int kBias = Weights::kBias;
  static constexpr int kMostRows = kLanes == 16 && Weights::kBits == 8 ? 6 : std::min(4, kTileRows);

  INLINE static void round(const F32* x, InputGroup& to) {
    round_evenly<Weights::kRun>(x, to, [](F32 codes) {
      const float sum = sum_of(codes);
      return __builtin_isfinite(sum) ? -kBias * static_cast<int>(sum) : 0;
    });
  }
  INLINE void begin(const InputGroup& x, int run) { sum = (I32)splat_word(x.starts + run); }
  INLINE void add(U32 w, U32 x) { sum = in_register(dot_bytes(sum, w, x)); }
  INLINE void halfway(const InputGroup&) {}
  INLINE I32 total(const InputGroup&) const { return sum; }
  I32 sum;
};

// Without VNNI, a whole run of small levels is summed in 16 bits. It may wrap around on the way.
template <class Weights, int bias>
struct ShortSums {
  static constexpr int kBias = bias, kMostRows = 5;
  static constexpr bool kFits =
      Weights::kRun / 2 * std::max(bias, Weights::kTop - bias) * 127 <= INT16_MAX;

  INLINE static void round(const F32* x, InputGroup& to) {
    round_evenly<Weights::kRun>(x, to, [](F32 codes) {
      return word_pair((I32)(kRounder - half_sums(codes) * float{bias}));
    });
  }
  INLINE void begin(const InputGroup& x, int run) {
    sum = bias ? (U16)splat_word(x.starts + run) : U16{};
  }
  INLINE void add(U32 w, U32 x) { sum = in_register(sum + (U16)byte_pairs(w, x)); }
  INLINE void halfway(const InputGroup&) {}
  INLINE I32 total(const InputGroup&) const { return dot_words(I32{}, (I16)sum, 1 + I16{}); }
  U16 sum;
};

// Levels of 8 bits are summed as OctetDot sums them, with a step for every eight inputs.
struct OctetSums {
  static constexpr int kBias = kByteBias, kMostRows = kRegisters == 32 ? 6 : 4;

  INLINE static void round(const F32* x, InputGroup& to) {
    constexpr int kMostUnits = 8192;  // so that a group's four octets sum within 32 bits
    constexpr int kVectors = kGroupVectors / 2;
    const F32 steps[] = {finest_steps<AnyBytes>(x), finest_steps<AnyBytes>(x + kVectors)};
    const float unit = largest_of(larger(steps[0], steps[1])) / kMostUnits;
    F32 sums{};
    UNROLL for (int half = 0; half < 2; half++) {
      OctetDot::Run run;
      sums += round_octets(x + half * kVectors, steps[half], unit, run);
      std::memcpy(to.codes + half * sizeof run.codes, run.codes, sizeof run.codes);
      to.starts[half] = read<int32_t>(run.starts);
      to.multipliers[half] = read<int32_t>(run.multipliers);
    }
    to.scale = unit;
    to.sum = unit * sum_of(sums);
  }
  INLINE void begin(const InputGroup& x, int) { octets = (U16)splat_word(x.starts); }
  INLINE void add(U32 w, U32 x) { octets = in_register(octets + (U16)byte_pairs(w, x)); }
  INLINE void halfway(const InputGroup& x) {
    first = dot_words(I32{}, (I16)octets, (I16)splat_word(x.multipliers));
    octets = (U16)splat_word(x.starts + 1);
  }
  INLINE I32 total(const InputGroup& x) const {
    return dot_words(first, (I16)octets, (I16)splat_word(x.multipliers + 1));
  }
  I32 first;
  U16 octets;
};

// Weights that have offsets can take any bias, since the offsets make up for it.
template <class Weights>
constexpr auto sums_for() {
  using Plain = ShortSums<Weights, Weights::kBias>;
  using Centred = ShortSums<Weights, (Weights::kTop + 1) / 2>;
  if constexpr (!kBytePairsSaturate) {
    return LongSums<Weights>{};
  } else if constexpr (Plain::kFits) {
    return Plain{};
  } else if constexpr (Weights::kHasOffsets && Centred::kFits) {
    return Centred{};
  } else {
    static_assert(Weights::kRun == kGroup);
    static_assert(Weights::kBias == (Weights::kHasOffsets ? 0 : OctetSums::kBias));
    return OctetSums{};
  }
}
template <class Weights>
using SumsFor = decltype(sums_for<Weights>());

template <class Weights>
void quantize_row(const float* x, long count, InputGroup* groups) {
  for (long start = 0; start < count; start += kGroup) {
    F32 values[kGroupVectors];
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      values[i / kLanes] = load(x + start + i, count - start - i);
    }
    SumsFor<Weights>::round(values, *groups++);
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
