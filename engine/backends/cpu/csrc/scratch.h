// What each kernel keeps in a workspace's scratch memory, and how much room that takes.
#pragma once

#include "types.h"

namespace kvrelay {

// The most that a wide group of one row's inputs takes, in any narrower type.
constexpr long kWideInputBytes = 2 * kWideGroup + sizeof(Line);

// Room for a copy of a linear's input in a narrower type, with rows padded for matrix tiles.
constexpr long linear_scratch_bytes(long rows, long inputs) {
  return round_up(rows, 16) * (ceil_div(inputs, kWideGroup) * kWideInputBytes + sizeof(Line));
}

// Room for each split's query and unnormalised output, with lines for its sums and maximum.
constexpr long attention_scratch_bytes(long rows, long heads, long dim) {
  return rows * heads * kMaxSplits * 2 * (dim * sizeof(float) + sizeof(Line));
}

struct MixtureShape {
  MixtureShape(Experts gate_up, Experts down, long chosen)
      : experts(gate_up.size()),
        chosen(chosen),
        inputs(std::max(gate_up[0].inputs, down[0].inputs)),
        outputs(std::max(gate_up[0].outputs, down[0].outputs)) {}
  long experts, chosen;  // in all, and for each row
  long inputs, outputs;  // of whichever matrix has more
};

// The arrays of kernels/linear/experts.h. Without `memory` it only counts their bytes.
struct MixtureScratch {
  struct ExpertRows {
    long expert;
    Range rows;
  };

  MixtureScratch(const MixtureShape& shape, long rows, void* memory = nullptr) {
    auto take = [&]<class T>(T*& array, long count) {
      if (memory) array = reinterpret_cast<T*>(static_cast<char*>(memory) + bytes);
      bytes += round_up(count * sizeof(T), sizeof(Line));
    };
    const long pairs = rows * shape.chosen;
    take(counts, shape.experts);
    take(places, pairs);
    take(blocks, pairs);
    take(outputs, pairs * padded_width(shape.outputs));
    // A matrix tile reads up to 15 rows past an expert's last.
    take(inputs, (pairs + 15) * padded_width(round_up(shape.inputs, kWideGroup)));
  }

  int32_t* counts = nullptr;  // [expert]
  int32_t* places = nullptr;  // [row, rank]: the pair's row of `inputs` and `outputs`
  ExpertRows* blocks = nullptr;
  float *outputs = nullptr, *inputs = nullptr;
  long bytes = 0;
};

}  // namespace kvrelay
