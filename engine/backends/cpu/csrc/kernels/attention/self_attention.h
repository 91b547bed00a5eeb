// Attention within each sequence of a batch, whose keys and values are activations and not cached.
//
// The tiles are those of prefill.h. All the sequences' tiles form one job, since most are short.
#pragma once

#include "prefill.h"

namespace kvrelay::KVRELAY_BUILD {

// What one head adds to a score, by the distance from the key to the query, in doublings.
class DistanceBias {
 public:
  DistanceBias(Vector table, long heads, long head) : distances_(table.size / heads) {
    if (!distances_) return;
    // Each end is repeated, so that a vector can be loaded from any distance.
    for (long i = 0; i < distances_ + 2 * kLanes; i++) {
      padded_[i] = table.data[std::clamp(i - kLanes, 0L, distances_ - 1) * heads + head] * kLog2e;
    }
  }

  // The lanes of `scores` are consecutive queries. The first lies `distance` after the first key.
  INLINE void add_to(float* scores, long keys, long distance) const {
    if (!distances_) return;
    for (long key = 0; key < keys; key++, scores += kPanelColumns) {
      const long at = std::clamp(kLanes + distances_ / 2 + distance - key, 0L, kLanes + distances_);
      store(scores, load(scores) + load(padded_ + at));
    }
  }

 private:
  const long distances_;
  float padded_[kMaxBiasDistances + 2 * kLanes];
};

// One sequence's keys and values as rows of activations. See CachedKeys.
template <class Exact>
struct RowKeys {
  using Element = float;
  using Products = ProductsFor<float, Exact>;
  Rows keys, values;
  long dim;
  const DistanceBias& bias;

  void find(KvBlock<float>& block, long head, long first, Range wanted) const {
    for (long i = 0; i < block.count; i++) {
      const bool is_wanted = wanted.contains(first + i);
      block.keys[i] = is_wanted ? keys[first + i] + head * dim : nullptr;
      block.values[i] = is_wanted ? values[first + i] + head * dim : nullptr;
    }
  }

  void prefetch(long head, Range positions) const {
    for (long row = positions.begin; row < positions.end; row++) {
      for (long i = head * dim; i < (head + 1) * dim; i += kPanelColumns) {
        prefetch_to_l2(keys[row] + i);
        prefetch_to_l2(values[row] + i);
      }
    }
  }

  INLINE void add_bias(float* scores, long count, long distance) const {
    bias.add_to(scores, count, distance);
  }
};

template <class Exact>
void self_attention_as(const KernelContext& context, Rows out, Rows queries, Rows keys, Rows values,
                       const SelfAttention& op) {
  const Batch& batch = context.batch;
  const KvCache& kv = context.kv;
  const long group = queries.width / keys.width, heads = context.heads.size();
  const long reach = op.window ? std::min<long>(op.window, INT32_MAX) : INT32_MAX;
  const Range run{context.first_row, context.first_row + queries.count};
  const Range sequences{batch.sequence_of(run.begin), batch.sequence_of(run.end - 1) + 1};
  auto running_rows = [&](long s) {
    return Range{std::max<long>(batch.starts[s], run.begin),
                 std::min<long>(batch.starts[s + 1], run.end)};
  };
  auto tiles_of = [&](long s) {
    return ceil_div(running_rows(s).size() * group, RowKeys<Exact>::Products::kColumns);
  };
  // Every sequence gets as many tasks as the longest. Those beyond its own tiles do nothing.
  long most_tiles = 0;
  for (long s = sequences.begin; s < sequences.end; s++) {
    most_tiles = std::max(most_tiles, tiles_of(s));
  }

  auto run_tile = [&](long s, long tile, long head) {
    const Range all{batch.starts[s], batch.starts[s + 1]}, rows = running_rows(s);
    const Range part{rows.begin - run.begin, rows.end - run.begin};
    const long columns = rows.size() * group;
    const long width = round_up(ceil_div(columns, tiles_of(s)), kStripColumns);
    if (tile * width >= columns) return;
    for (long r = tile * width / group; r < std::min(columns, (tile + 1) * width) / group; r++) {
      for (long i = head * group * kv.dim; i < (head + 1) * group * kv.dim; i += kPanelColumns) {
        prefetch_to_l2(queries[part.begin + r] + i);
        prefetch_to_l2(out[part.begin + r] + i);
      }
    }
    const DistanceBias bias(op.bias, kv.heads, head);
    const RowKeys<Exact> source{keys.part(all), values.part(all), kv.dim, bias};
    source.prefetch(head, {0, std::min(all.size(), kBlockKeys)});
    const long ahead = op.causal ? 0 : reach - 1;
    const Queries own{.in = queries.part(part),
                      .out = out.part(part),
                      .first_position = rows.begin - all.begin,
                      .scale = op.scale,
                      .reach = {reach, /*chunked=*/false},
                      .sinks = nullptr,
                      .ahead = ahead,
                      .end = op.keys_of(all)};
    QueryTile(kv, source, own, head, {tile * width, std::min(columns, (tile + 1) * width)}).run();
  };
  context.pool.run(sequences.size() * most_tiles * heads, 4, [&](Range tasks) {
    for (long task = tasks.begin; task < tasks.end; task++) {
      const long tile = task / heads;
      run_tile(sequences.begin + tile / most_tiles, tile % most_tiles,
               context.heads.begin + task % heads);
    }
  });
}

// Its products are as exact as those over a cache of the context's type would be.
inline void self_attention(const KernelContext& context, Rows out, Rows queries, Rows keys,
                           Rows values, const SelfAttention& op) {
  with_kv_type(context.kv,
               [&]<class T>(T) { self_attention_as<T>(context, out, queries, keys, values, op); });
}

}  // namespace kvrelay::KVRELAY_BUILD
