// Gated DeltaNet and Mamba 2: shares out the heads, and picks a form for each run of rows.
#pragma once

#include "../../kernels.h"
#include "chunk.h"
#include "conv.h"
#include "step.h"

namespace kvrelay::KVRELAY_BUILD {

// Takes a head through some rows. `after` may be `before`.
template <Rule rule>
void advance_head(const RecurrentHead<rule>& head, Range rows, const float* before, float* after) {
  if (rows.size() <= kMaxDecodeRows) {
    for (long row = rows.begin; row < rows.end; row++) {
      recurrent_step(head, row, row == rows.begin ? before : after, after);
    }
    return;
  }
  const long first = head.offset_of(head.columns.begin);
  if (before != after)
    std::copy(before + first, before + head.offset_of(head.columns.end), after + first);
  for (long row = rows.begin; row < rows.end; row += kChunk) {
    Chunk<rule>(head, {row, std::min(row + kChunk, rows.end)}).advance(after);
  }
}

// A task is some columns of one head of one sequence. Each task of a head prepares its keys anew,
// so a head is cut only if threads would otherwise idle. The results do not depend on the cuts.
template <Rule rule>
void recurrence(const KernelContext& context, Rows out, const Recurrence& op) {
  const Range rows{context.first_row, context.first_row + out.count};
  const Range sequences = context.batch.sequences_in(rows);
  const long heads = sequences.size() * op.heads.count;
  const long wanted_cuts = ceil_div(context.pool.width(), heads);
  const long width = round_up(ceil_div(op.heads.value_dim, wanted_cuts), kStripColumns);
  const long cuts = ceil_div(op.heads.value_dim, width);
  context.pool.run(heads * cuts, 4, [&](Range tasks) {
    for (long task = tasks.begin; task < tasks.end; task++) {
      const long sequence = sequences.begin + task / cuts / op.heads.count;
      const long column = task % cuts * width;
      const Range columns{column, std::min(column + width, op.heads.value_dim)};
      const RecurrentHead<rule> head{op, out, task / cuts % op.heads.count, columns};
      auto advance_run = [&](Range run, const float* before, float* after) {
        advance_head(head, {run.begin - rows.begin, run.end - rows.begin}, before, after);
      };
      const long state = op.state + head.head * op.heads.head_floats();
      context.batch.for_state_runs(sequence, rows, state, advance_run);
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
