// Gives each sequence of a batch to the attention kernel that suits its number of queries.
#pragma once

#include "decode.h"
#include "prefill.h"

namespace kvrelay::KVRELAY_BUILD {

inline void attention(const KernelContext& context, Rows out, Rows queries, long layer, float scale,
                      Reach reach, const float* sinks, Rows both_ways) {
  const Batch& batch = context.batch;
  const long end = context.first_row + queries.count;
  auto is_short = [&](long s) {
    return !both_ways.data && batch.starts[s + 1] - batch.starts[s] <= kMaxDecodeRows;
  };
  with_kv_type(context.kv, [&]<class T>(T) {
    for (Range rows{context.first_row, context.first_row}; rows.end < end;) {
      const long sequence = batch.sequence_of(rows.end);
      long next = sequence + 1;
      while (is_short(sequence) && batch.starts[next] < end && is_short(next)) next++;
      rows = {rows.end, std::min<long>(end, batch.starts[next])};
      const Range part{rows.begin - context.first_row, rows.end - context.first_row};
      if (is_short(sequence)) {
        DecodeAttention<T>(context, rows, out.part(part), queries.part(part), layer, scale, reach,
                           sinks)
            .run();
      } else {
        const Range rest{rows.begin, batch.starts[sequence + 1]};
        const Queries own{.in = queries.part(part),
                          .out = out.part(part),
                          .first_position = batch.position(sequence, rows.begin),
                          .scale = scale,
                          .reach = reach,
                          .sinks = sinks,
                          .ahead = reach.fixed_end,
                          .end = reach.fixed_end ? reach.fixed_end : INT32_MAX,
                          .both_ways = both_ways.data ? both_ways.part(rest) : Rows{}};
        prefill_attention<T>(context, batch.layer_table(sequence, layer, context.kv), own);
      }
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
