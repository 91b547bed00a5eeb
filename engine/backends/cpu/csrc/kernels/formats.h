// Reads each packed weight format as float32. packing.py describes the layouts.
//
// `values(line, column, part)` is input number `part` of the kParts that start at `line`, for the
// kLanes columns from `column` on. Those inputs take kLines lines.
#pragma once

#include "code_formats.h"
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
    case Format::kQ8_0:
      return body(Q8_0Weights{});
    case Format::kQ5_0:
      return body(Q5_0Weights{});
    case Format::kQ4_0:
      return body(Q4_0Weights{});
    case Format::kIq4Nl:
      return body(Iq4NlWeights{});
    case Format::kMxfp4:
      return body(Mxfp4Weights{});
    case Format::kIq4Xs:
      return body(Iq4XsWeights{});
    case Format::kQ3K:
      return body(Q3KWeights{});
    case Format::kQ4K:
      return body(Q4KWeights{});
    case Format::kQ5K:
      return body(Q5KWeights{});
    case Format::kQ6K:
      return body(Q6KWeights{});
    case Format::kRotatedInt8:  // these are read a whole group at a time, by linear/wide/
    case Format::kRotatedInt4:
      return;
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
