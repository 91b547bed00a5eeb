// The kernels as a table of functions. kernels/build.cpp is compiled into one per instruction set.
// engine/ops/reference.py says what each computes.
#pragma once

#include <vector>

#include "pool.h"
#include "types.h"

namespace kvrelay {

// What every kernel may use. Row 0 of its operands is row `first_row` of the batch.
struct Step {
  Pool& pool;
  const Batch& batch;
  const KvCache& kv;
  long first_row;
  Range heads;  // the KV heads that attention covers
  void* scratch;
};

// Room for a copy of a linear's input in a narrower type, with rows padded for matrix tiles.
constexpr long linear_scratch_bytes(long rows, long inputs) {
  return round_up(rows, 16) * (2 * round_up(inputs, kGroup) + sizeof(Line));
}

// Room for each split's unnormalised output, with a line for its maximum and sum.
constexpr long attention_scratch_bytes(long sequences, long heads, long dim) {
  return sequences * heads * kMaxSplits * (dim * sizeof(float) + sizeof(Line));
}

struct Kernels {
  void (*embed)(const Step&, Rows out, const Weight& table);
  void (*rms_norm)(const Step&, Rows out, Rows x, const float* weight, float eps);
  // `bias` and `residual.data` may be null.
  void (*linear)(const Step&, Rows out, Rows x, const Weight&, const float* bias, Rows residual);
  void (*silu_mul)(const Step&, Rows out, Rows gate, Rows up);
  void (*rope_angles)(const Step&, Rows out, const float* frequencies);
  void (*rope)(const Step&, Rows out, Rows x, Rows angles);
  void (*store_kv)(const Step&, Rows keys, Rows values, long layer);
  void (*attention)(const Step&, Rows out, Rows queries, long layer, float scale);
  void (*sample)(const Step&, Rows logits);
};

struct Build {
  const char* name;
  const Kernels* kernels;
};

// The builds that this CPU can run, fastest first.
const std::vector<Build>& supported_builds();

}  // namespace kvrelay
