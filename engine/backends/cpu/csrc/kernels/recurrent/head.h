// One head of a recurrence, and what it reads of each token. With S as its state, a token does:
//
//   S = decay * S
//   update = strength * value              in Mamba 2
//   update = strength * (value - key S)    under the delta rule
//   S = S + outer(key, update)
//   out = query S
//
// No column of S depends on another, so threads may share out a head's columns.
#pragma once

#include <math.h>

#include "../../recurrence.h"
#include "../multiply.h"

namespace kvrelay::KVRELAY_BUILD {

// A decay below this counts as 0, which keeps products clear of slow subnormals.
constexpr float kLeastDecay = 1e-18f;

struct Gates {
  float decay, strength;
};

template <Rule rule>
struct RecurrentHead {
  const Recurrence& op;
  Rows all_out;
  long head;
  Range columns;  // of the values, in whole panels

  long key_dim() const { return op.heads.key_dim; }
  const float* value(long row) const { return op.values[row] + head * op.heads.value_dim; }
  float* out(long row) const { return all_out[row] + head * op.heads.value_dim; }
  // Where a column's first element lies in the head's state.
  long offset_of(long column) const {
    return column / kPanelColumns * kPanelColumns * key_dim() + column % kPanelColumns;
  }

  Gates gates(long row) const {
    const float dt = op.dt[row][head] + op.dt_bias[head];
    const float step = dt > 20 ? dt : log1pf(expf(dt));  // softplus
    const float decay = expf(-expf(op.a_log[head]) * step);
    const float strength = rule == Rule::kDelta ? 1 / (1 + expf(-op.beta[row][head])) : step;
    return {decay < kLeastDecay ? 0 : decay, strength};
  }

  // The part of a token's result that does not come from the state.
  INLINE F32 skipped(F32 value) const {
    return rule == Rule::kMamba ? value * op.skip[head] : F32{};
  }

  // A head's part of a row is too short for the CPU's own prefetcher to follow.
  void prefetch_row(long row) const {
    const long first = op.heads.key_head(head) * key_dim();
    for (long i = first; i < first + key_dim(); i += kPanelColumns) {
      prefetch_to_l2(op.queries[row] + i);
      prefetch_to_l2(op.keys[row] + i);
    }
    for (long column = columns.begin; column < columns.end; column += kPanelColumns) {
      prefetch_to_l2(value(row) + column);
      prefetch_to_l2(out(row) + column);
    }
  }

  void read_key(long row, float* to) const { read_head(op.keys[row], to, 1); }
  void read_query(long row, float* to) const {
    read_head(op.queries[row], to, 1 / sqrtf(key_dim()));
  }

 private:
  // Copies this head's part of a row of keys or queries. The delta rule scales it to `length`.
  void read_head(const float* row, float* to, float length) const {
    const float* from = row + op.heads.key_head(head) * key_dim();
    float scale = 1;
    if constexpr (rule == Rule::kDelta) {
      F32 squares{};
      for (long i = 0; i < key_dim(); i += kLanes) squares += load(from + i) * load(from + i);
      scale = length / sqrtf(sum_of(squares) + 1e-6f);
    }
    for (long i = 0; i < key_dim(); i += kLanes) store(to + i, load(from + i) * scale);
  }
};

}  // namespace kvrelay::KVRELAY_BUILD
