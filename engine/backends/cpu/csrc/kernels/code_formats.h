// Reads the formats that have a scale for every 16 or 32 codes. packing.py describes the layouts.
//
// A weight is scale * (byte - kBias) + offset, for an unsigned byte of at most kTop. Each function
// takes the first line of kParts inputs, and reads the kLanes columns from `column` on. Among those
// inputs, `group` counts 32 at a time, and `run` counts the kRun that share a scale.
#pragma once

#include "convert.h"
#include "dots.h"

namespace kvrelay::KVRELAY_BUILD {

// Evenly spaced levels, which need no table. 32 codes take a line for each of their bits.
template <int bits, int bias = 0, int top = (1 << bits) - 1>
struct PlainCodes {
  static constexpr int kBits = bits, kBias = bias, kTop = top;

  // The codes of inputs 4 * quad to 4 * quad + 3, a byte each.
  INLINE static U32 bytes(const Line* lines, int column, int quad) {
    if constexpr (bits == 8) return read<U32>(lines[quad].words + column);
    const U32 low = read<U32>(lines[quad / 2].words + column) >> (quad % 2 * 4) & 0x0f0f0f0f;
    if constexpr (bits == 4) return low;
    const int place = quad * (bits - 4), shift = place % 8;
    const U32 high = read<U32>(lines[4 + place / 8].words + column);
    return low |
           ((shift > 4 ? high >> (shift - 4) : high << (4 - shift)) & (kTop - 15) * 0x01010101u);
  }
};

// Codes of 4 bits that stand for any 16 levels.
template <int bias, int... levels>
struct TableCodes {
  static constexpr int kBits = 4, kBias = bias, kTop = std::max({levels...}) + bias;
  static constexpr uint8_t kTable[16] = {(levels + bias)...};

  INLINE static U32 bytes(const Line* lines, int column, int quad) {
    return look_up(kTable, PlainCodes<4>::bytes(lines, column, quad));
  }
};

// Input `part` of any of these formats, as a float.
template <class Weights>
INLINE F32 dequantized(const Line* line, int column, int part) {
  const U32 bytes = Weights::bytes(line, column, part / kGroup, part % kGroup / 4);
  const I32 level = (I32)(bytes >> (part % 4 * 8) & 0xff) - Weights::kBias;
  const int run = part / Weights::kRun;
  return Weights::scales(line, column, run) * to_float(level) + Weights::offsets(line, column, run);
}

// One of the two float16 that each column has in a line.
INLINE F32 half_of(const Line* line, int column, int which) {
  return load(reinterpret_cast<const F16*>(line) + which * kPanelColumns + column);
}

// int8 and int4, which have a scale and an offset for each group.
template <int bits>
struct QuantizedWeights : PlainCodes<bits> {
  static constexpr int kParts = kGroup, kRun = kGroup, kLines = 1 + bits;
  static constexpr bool kHasOffsets = true;

  INLINE static F32 scales(const Line* line, int column, int) { return half_of(line, column, 0); }
  INLINE static F32 offsets(const Line* line, int column, int) { return half_of(line, column, 1); }
  INLINE static U32 bytes(const Line* line, int column, int, int quad) {
    return PlainCodes<bits>::bytes(line + 1, column, quad);
  }
  INLINE static F32 values(const Line* line, int column, int part) {
    return dequantized<QuantizedWeights>(line, column, part);
  }
};

// One of GGUF's types, which blocks.py describes.
template <Format format, class Codes, int run_inputs = kGroup, bool has_minimums = false>
struct BlockWeights : Codes {
  static constexpr int kParts = inputs_per_group(format), kLines = lines_per_group(format);
  static constexpr int kRun = run_inputs, kRuns = kParts / kRun;
  static constexpr bool kHasOffsets = has_minimums;

  INLINE static F32 scales(const Line* line, int column, int run) {
    if constexpr (kRuns == 2) return half_of(line, column, run);
    return half_of(line, column, 0) * multipliers(line, column, run);
  }
  INLINE static F32 offsets(const Line* line, int column, int run) {
    if constexpr (!has_minimums) return F32{};
    return -half_of(line, column, 1) * multipliers(line, column, kRuns + run);
  }
  INLINE static U32 bytes(const Line* line, int column, long group, int quad) {
    constexpr int kScaleLines = kLines - kParts / kGroup * Codes::kBits;
    return Codes::bytes(line + kScaleLines + group * Codes::kBits, column, quad);
  }
  INLINE static F32 values(const Line* line, int column, int part) {
    return dequantized<BlockWeights>(line, column, part);
  }

 private:
  INLINE static F32 multipliers(const Line* line, int column, int which) {
    return load(reinterpret_cast<const int8_t*>(line + 1) + which * kPanelColumns + column);
  }
};

using Iq4Codes =
    TableCodes<128, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using Fp4Codes = TableCodes<12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

using Q8_0Weights = BlockWeights<Format::kQ8_0, PlainCodes<8, 128>>;
using Q5_0Weights = BlockWeights<Format::kQ5_0, PlainCodes<5, 16>>;
using Q4_0Weights = BlockWeights<Format::kQ4_0, PlainCodes<4, 8>>;
using Iq4NlWeights = BlockWeights<Format::kIq4Nl, Iq4Codes>;
using Mxfp4Weights = BlockWeights<Format::kMxfp4, Fp4Codes>;
using Iq4XsWeights = BlockWeights<Format::kIq4Xs, Iq4Codes>;
using Q3KWeights = BlockWeights<Format::kQ3K, PlainCodes<4, 4, 7>, 16>;
using Q4KWeights = BlockWeights<Format::kQ4K, PlainCodes<4>, kGroup, true>;
using Q5KWeights = BlockWeights<Format::kQ5K, PlainCodes<5>, kGroup, true>;
using Q6KWeights = BlockWeights<Format::kQ6K, PlainCodes<6, 32>, 16>;

}  // namespace kvrelay::KVRELAY_BUILD
