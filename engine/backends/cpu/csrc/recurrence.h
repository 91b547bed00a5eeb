// The operands of the recurrent ops. engine/backends/reference/recurrent.py defines the ops.
#pragma once

#include "types.h"

namespace kvrelay {

constexpr int kMaxTaps = 8;
constexpr int kMaxRecurrentDim = 256;  // of a head's keys, and of its values

// Mamba 2 adds a token's value to the state. The delta rule first subtracts what the state already
// holds for the token's key.
enum class Rule { kMamba, kDelta };

struct RecurrentHeads {
  long count, key_heads, key_dim, value_dim;
  bool tiled;  // whether heads take the key heads in turn, and not in groups

  long key_head(long head) const { return tiled ? head % key_heads : head / (count / key_heads); }
  long head_floats() const { return key_dim * value_dim; }
  bool have_kernels() const {
    auto fits = [](long dim) { return dim % kPanelColumns == 0 && dim <= kMaxRecurrentDim; };
    return count % key_heads == 0 && fits(key_dim) && fits(value_dim);
  }
};

// A head's state is a [key_dim, value_dim] matrix, which lies in panels of kPanelColumns columns.
struct Recurrence {
  RecurrentHeads heads;
  Rows queries, keys, values, dt;
  Rows beta;  // of the delta rule only
  const float *a_log, *dt_bias;
  const float* skip;  // of Mamba only
  long state;         // where the heads' states begin in a slot
};

}  // namespace kvrelay
