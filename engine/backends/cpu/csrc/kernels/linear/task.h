// A block of a linear's rows, and what becomes of its sums.
#pragma once

#include "../multiply.h"
#include "../rowwise.h"
#include "../tiles.h"

namespace kvrelay::KVRELAY_BUILD {

// x is prepared for the method, but its width still counts inputs.
struct Linear {
  Rows out, x;
  const Weight& weight;
  const float* bias;
  Rows residual;
  // If set, `out` has half of the weight's outputs: the activated first half times the second.
  Gate gate = Gate::kNone;
  Gelu gelu = Gelu::kNone;  // that the sums go through. Then there is no gate

  // A gated strip is a panel of each half, so that a task has both factors.
  long strip_columns() const { return gate == Gate::kNone ? kStripColumns : kPanelColumns; }
  long strips() const { return ceil_div(out.width, strip_columns()); }
  // A strip's first output. Gated strips take the even panels first, as they lie in memory.
  long column_of(long strip) const {
    if (gate == Gate::kNone) return strip * kStripColumns;
    const long evens = ceil_div(out.width, kStripColumns);
    return strip % evens * kStripColumns + strip / evens * kPanelColumns;
  }
  Strip<const Line> weights(long strip) const {
    const long column = column_of(strip);
    const Line* first = weight.panel_of(column);
    if (gate == Gate::kNone) return {first, weight.half_lines()};
    return {first, weight.panel_of(out.width + column) - first};
  }
};

template <F32 activate(F32)>
void write_gated(const Linear& op, Strip<Line> sums, Range rows, long column) {
  for (long i = 0; i < kPanelColumns; i += kLanes) {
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

INLINE F32 apply_gelu(Gelu form, F32 x) {
  return form == Gelu::kErf ? erf_gelu(x) : form == Gelu::kTanh ? gelu(x) : x;
}

// A strip that lies wholly within the outputs.
template <Gelu form>
INLINE void write_whole(const Linear& op, Strip<Line> sums, Range rows, long column) {
  const Rows out = op.out.part(rows), residuals = op.residual.part(rows);
  UNROLL for (int i = 0; i < kStripColumns; i += kLanes) {
    const F32 bias = op.bias ? load(op.bias + column + i) : F32{};
    for (long r = 0; r < out.count; r++) {
      F32 sum = apply_gelu(form, load(sums.at(r, i)) + bias);
      if (residuals.data) sum += load(residuals[r] + column + i);
      store(out[r] + column + i, sum);
    }
  }
}

// Finishes some rows of a strip. Row 0 of `sums` is the first of `rows`.
inline void write_out(const Linear& op, Strip<Line> sums, Range rows, long strip) {
  const long first = op.column_of(strip);
  if (op.gate == Gate::kSilu) return write_gated<silu>(op, sums, rows, first);
  if (op.gate == Gate::kGelu) return write_gated<gelu>(op, sums, rows, first);
  const long width = std::min<long>(op.out.width - first, kStripColumns);
  if (width == kStripColumns) {
    if (op.gelu == Gelu::kErf) return write_whole<Gelu::kErf>(op, sums, rows, first);
    if (op.gelu == Gelu::kTanh) return write_whole<Gelu::kTanh>(op, sums, rows, first);
    return write_whole<Gelu::kNone>(op, sums, rows, first);
  }
  const float* bias = op.bias ? op.bias + first : nullptr;
  const Rows out = op.out.part(rows), residuals = op.residual.part(rows);
  for (long r = 0; r < out.count; r++) {
    const float* residual = residuals.data ? residuals[r] + first : nullptr;
    float* to = out[r] + first;
    for (long i = 0; i < width; i += kLanes) {
      F32 sum = load(sums.at(r, i));
      if (bias) sum += load(bias + i, width - i);
      sum = apply_gelu(op.gelu, sum);
      if (residual) sum += load(residual + i, width - i);
      store(to + i, sum, width - i);
    }
  }
}

// A task is a block of rows by a few strips. Its inputs stay in L2.
constexpr long kBlockRows = 192, kBlockStrips = 4;

// With many rows and few inputs, as small encoders have, writing the sums out is a large part of a
// task. Such a task writes them tile by tile. For any other that was measured to be no faster.
constexpr long kLeastEarlyRows = 48, kMostEarlyInputs = 768;

// The operands and the sums of one task.
class Block {
 public:
  Block(const Linear& op, Range strips)
      : x(op.x),
        strips(strips),
        op_(op),
        writes_early_(op.gate == Gate::kNone && x.count >= kLeastEarlyRows &&
                      x.width <= kMostEarlyInputs) {}
  Strip<const Line> weights(long strip) const { return op_.weights(strip); }
  Strip<Line> sums(long strip) {
    const long height = round_up(x.count, kTileHeight);
    return {lines_ + (strip - strips.begin) * 2 * height, height};
  }

  // May write out a tile's rows of a strip, whose sums are complete, and fetch where the next
  // tile's will go. Those cache misses then pass while it multiplies, and not all after the block.
  // A method calls this for all of its sums or for none.
  INLINE void finish_tile(long strip, Range rows) {
    if (writes_early_) write_early(strip, rows);
  }

  // Writes out the sums, unless finish_tile has.
  void finish() {
    for (long s = strips.begin; s < strips.end && !is_written_; s++) {
      write_out(op_, sums(s), {0, x.count}, s);
    }
  }

  const Rows x;  // prepared, but its width still counts inputs
  const Range strips;

 private:
  void write_early(long strip, Range rows) {
    is_written_ = true;
    write_out(op_, sums(strip).from(rows.begin), rows, strip);
    const bool ends_strip = rows.end == x.count;
    if (ends_strip && strip + 1 == op_.strips()) return;
    const long column = op_.column_of(strip + ends_strip), first = ends_strip ? 0 : rows.end;
    for (long r = first; r < std::min(first + kTileRows, x.count); r++) {
      for (long i = column; i < column + kStripColumns; i += kPanelColumns) {
        prefetch(op_.out[r] + i);
        if (op_.residual.data) prefetch(op_.residual[r] + i);
      }
    }
  }

  const Linear& op_;
  const bool writes_early_;
  bool is_written_ = false;
  Line lines_[kBlockStrips * 2 * kBlockRows];
};

// For a method whose `multiply` fills a block's sums.
template <class Method>
struct ByBlocks : Method {
  static constexpr bool kOnTiles = false;
  static void compute(const Linear& op, Range strips) {
    for (long strip = strips.begin; strip < strips.end; strip += kBlockStrips) {
      Block block(op, {strip, std::min(strip + kBlockStrips, strips.end)});
      Method::multiply(block);
      block.finish();
    }
  }
};

}  // namespace kvrelay::KVRELAY_BUILD
