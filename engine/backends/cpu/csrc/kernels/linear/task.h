// A block of a linear's rows, and what becomes of its sums.
#pragma once

#include "../multiply.h"
#include "../rowwise.h"

namespace kvrelay::KVRELAY_BUILD {

// x is prepared for the method, but its width still counts inputs.
struct Linear {
  Rows out, x;
  const Weight& weight;
  const float* bias;
  Rows residual;
  // If set, `out` has half of the weight's outputs: the activated first half times the second.
  Gate gate = Gate::kNone;

  // A gated strip is a panel of each half, so that a task has both factors.
  long strip_columns() const { return gate == Gate::kNone ? kStripColumns : kPanelColumns; }
  long strips() const { return ceil_div(out.width, strip_columns()); }
  Strip<const Line> weights(long strip) const {
    const long column = strip * strip_columns();
    const Line* first = weight.panel_of(column);
    if (gate == Gate::kNone) return {first, weight.half_lines()};
    return {first, weight.panel_of(out.width + column) - first};
  }
};

template <F32 activate(F32)>
void write_gated(const Linear& op, Strip<Line> sums, Range rows, long strip) {
  for (long i = 0, column = strip * kPanelColumns; i < kPanelColumns; i += kLanes) {
    const F32 gate_bias = op.bias ? load(op.bias + column + i) : F32{};
    const F32 up_bias = op.bias ? load(op.bias + op.out.width + column + i) : F32{};
    const Rows out = op.out.part(rows);
    for (long r = 0; r < out.count; r++) {
      const F32 gate = load(sums.at(r, i)) + gate_bias;
      const F32 up = load(sums.at(r, kPanelColumns + i)) + up_bias;
      store(out[r] + column + i, activate(gate) * up);
    }
  }
}

// Finishes some rows of some strips. Row 0 of `sums` is the first of `rows`.
inline void write_out(const Linear& op, Strip<Line> sums, Range rows, Range strips) {
  if (op.gate == Gate::kSilu) return write_gated<silu>(op, sums, rows, strips.begin);
  if (op.gate == Gate::kGelu) return write_gated<gelu>(op, sums, rows, strips.begin);
  const long first = strips.begin * kStripColumns;
  const long width = std::min(op.out.width - first, strips.size() * kStripColumns);
  const float* bias = op.bias ? op.bias + first : nullptr;
  const Rows out = op.out.part(rows), residuals = op.residual.part(rows);
  for (long r = 0; r < out.count; r++) {
    const float* residual = residuals.data ? residuals[r] + first : nullptr;
    float* to = out[r] + first;
    for (long i = 0; i < width; i += kLanes) {
      F32 sum = load(sums.at(r, i));
      if (bias) sum += load(bias + i, width - i);
      if (residual) sum += load(residual + i, width - i);
      store(to + i, sum, width - i);
    }
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
