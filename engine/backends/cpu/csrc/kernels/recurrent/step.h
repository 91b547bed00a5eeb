// The recurrent form, for decode: one token at a time. It is bound by reading and writing the
// state.
#pragma once

#include "head.h"

namespace kvrelay::KVRELAY_BUILD {

// Returns the sum of term(i) for i below `count`, which is a multiple of 4.
template <class Term>
INLINE F32 sum_over(long count, const Term& term) {
  F32 sums[4] = {};  // several, so that no addition waits for the one before
  for (long i = 0; i < count; i += 4) {
    UNROLL for (int j = 0; j < 4; j++) sums[j] += term(i + j);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Takes a head through one token. `after` may be `before`.
template <Rule rule>
void recurrent_step(const RecurrentHead<rule>& head, long row, const float* before, float* after) {
  const long dim = head.key_dim();
  const Gates gates = head.gates(row);
  alignas(64) float key[kMaxRecurrentDim], query[kMaxRecurrentDim];
  head.read_key(row, key);
  head.read_query(row, query);
  for (long column = head.columns.begin; column < head.columns.end; column += kLanes) {
    const float* from = before + head.offset_of(column);
    float* to = after + head.offset_of(column);
    const F32 value = load(head.value(row) + column);
    F32 update = value;
    if constexpr (rule == Rule::kDelta) {
      auto recalled = [&](long i) { return key[i] * load(from + i * kPanelColumns); };
      update -= gates.decay * sum_over(dim, recalled);
    }
    update *= gates.strength;
    const F32 result = sum_over(dim, [&](long i) {
      prefetch(from + (dim + i) * kPanelColumns);  // the next panel
      const F32 state = gates.decay * load(from + i * kPanelColumns) + key[i] * update;
      store(to + i * kPanelColumns, state);
      return query[i] * state;
    });
    store(head.out(row) + column, result + head.skipped(value));
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
