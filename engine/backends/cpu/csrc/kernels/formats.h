// Reads each packed weight format as float32. packing.py describes the layouts.
//
// `values(line, column, part)` is input number `part` of the kParts that start at `line`, for the
// kLanes columns from `column` on. Those inputs take kLines lines.
#pragma once

#include "convert.h"

namespace kvrelay::KVRELAY_BUILD {

struct Float32Weights {
  static constexpr int kParts = 1, kLines = 1;
  INLINE static F32 values(const Line* line, int column, int) { return load(line->words + column); }
};

struct Bfloat16Weights {
  static constexpr int kParts = 2, kLines = 1;
  INLINE static F32 values(const Line* line, int column, int part) {
    const F32 pairs = load(line->words + column);
    return part ? high_bf16(pairs) : low_bf16(pairs);
  }
};

struct Float16Weights {
  static constexpr int kParts = 2, kLines = 1;
  INLINE static F32 values(const Line* line, int column, int part) {
    return load(reinterpret_cast<const F16*>(line) + part * kPanelColumns + column);
  }
};

// A weight is scale * code + offset.
template <int bits>
struct QuantizedWeights {
  static constexpr int kBits = bits, kParts = kGroup, kLines = 1 + bits;
  INLINE static F32 scales(const Line* line, int column) {
    return Float16Weights::values(line, column, 0);
  }
  INLINE static F32 offsets(const Line* line, int column) {
    return Float16Weights::values(line, column, 1);
  }
  // The codes of inputs 4 * quad to 4 * quad + 3, a byte each.
  INLINE static U32 codes(const Line* line, int column, int quad) {
    if constexpr (bits == 8) return read<U32>(line[1 + quad].words + column);
    return read<U32>(line[1 + quad / 2].words + column) >> (quad % 2 * 4) & 0x0f0f0f0f;
  }
  INLINE static F32 values(const Line* line, int column, int part) {
    const U32 code = codes(line, column, part / 4) >> (part % 4 * 8) & 0xff;
    return scales(line, column) * to_float((I32)code) + offsets(line, column);
  }
};

// Input `input` of a whole panel.
template <class Weights>
INLINE F32 weights_at(const Line* panel, int column, unsigned long input) {
  return Weights::values(panel + input / Weights::kParts * Weights::kLines, column,
                         input % Weights::kParts);
}

// Calls body with a value of the type that reads `format`.
template <class Body>
INLINE void with_weights(Format format, const Body& body) {
  switch (format) {
    case Format::kFloat32:
      return body(Float32Weights{});
    case Format::kBfloat16:
      return body(Bfloat16Weights{});
    case Format::kFloat16:
      return body(Float16Weights{});
    case Format::kInt8:
      return body(QuantizedWeights<8>{});
    case Format::kInt4:
      return body(QuantizedWeights<4>{});
    case Format::kRotatedInt8:  // these are read a whole group at a time, by linear/wide/
    case Format::kRotatedInt4:
      return;
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
