// Gives each sequence of a batch to the attention kernel that suits its number of queries.
#pragma once

#include "decode.h"
#include "prefill.h"

namespace kvrelay::KVRELAY_BUILD {

inline void attention(const KernelContext& context, Rows out, Rows queries, long layer, float scale,
                      long window) {
  const long reach = window ? std::min<long>(window, INT32_MAX) : INT32_MAX;
  const Batch& batch = context.batch;
  const long end = context.first_row + queries.count;
  auto single = [&](long s) { return batch.starts[s + 1] - batch.starts[s] == 1; };
  with_kv_type(context.kv, [&]<class T>(T) {
    for (long row = context.first_row, count; row < end; row += count) {
      const long sequence = batch.sequence_of(row);
      auto part = [&](Rows all) {
        return Rows{all[row - context.first_row], count, all.width, all.stride};
      };
      if (single(sequence)) {
        for (count = 1; row + count < end && single(sequence + count);) count++;
        const Range sequences{sequence, sequence + count};
        DecodeAttention<T>(context, sequences, part(out), part(queries), layer, scale, reach).run();
      } else {
        count = std::min<long>(end, batch.starts[sequence + 1]) - row;
        prefill_attention<T>(
            context, {part(queries), part(out), batch.layer_table(sequence, layer, context.kv),
                      batch.position(sequence, row), scale, reach});
      }
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
