// Attention for many queries of one sequence, head by head.
//
// A task is a tile of columns, each one query of one of a KV head's query heads. Columns lie along
// the lanes, so the softmax needs no sums across lanes. Keys pass in blocks under a running
// maximum, so no score matrix is formed.
#pragma once

#include "products.h"
#include "softmax.h"

namespace kvrelay::KVRELAY_BUILD {

// Consecutive queries of one sequence.
struct Queries {
  Rows in, out;
  long first_position;
  float scale;
  Reach reach;
  const float* sinks;  // a score for each query head, or null
  // It also sees so many after its own, but none from `end` on.
  long ahead = 0, end = INT32_MAX;
  // Or it sees to the end of its run of marked rows. These go on to the end of the sequence.
  Rows both_ways{};

  // The last row of the run that `row` is in, or `row` itself if it is in none.
  long end_of_run(long row) const {
    while (row + 1 < both_ways.count && both_ways[row][0] > 0 && both_ways[row + 1][0] > 0) row++;
    return row;
  }
};

// The keys and values of one sequence in the cache. self_attention.h has another such source.
template <class T>
struct CachedKeys {
  using Element = T;
  using Products = ProductsFor<T>;
  const KvCache& kv;
  LayerTable table;

  // Points the block at one head's positions from `first` on.
  void find(KvBlock<T>& block, long head, long first, Range wanted) const {
    for (long run = 0; run < block.count; run += kRun) {
      const T* key = kv.key<T>(table, head, first + run);
      for (long i = run; i < run + kRun; i++, key += kv.width()) {
        const bool is_wanted = wanted.contains(first + i);
        block.keys[i] = is_wanted ? key : nullptr;
        block.values[i] = is_wanted ? key + kv.key_to_value() : nullptr;
      }
    }
  }

  void prefetch(long head, Range positions) const {
    for (long position = positions.begin; position < positions.end;) {
      const T* key = kv.key<T>(table, head, position);
      const long count = std::min(positions.end - position, kRun - position % kRun);
      for (long i = 0; i < count * kv.width(); i += sizeof(Line) / sizeof(T)) {
        prefetch_to_l2(key + i);
        prefetch_to_l2(key + kv.key_to_value() + i);
      }
      position += count;
    }
  }

  void add_bias(float* /*scores*/, long /*keys*/, long /*distance*/) const {}
};

template <class Keys>
class QueryTile {
 public:
  QueryTile(const KvCache& kv, const Keys& keys, const Queries& queries, long head, Range columns)
      : keys_(keys),
        queries_(queries),
        head_(head),
        columns_(columns),
        group_(queries.in.width / kv.dim / kv.heads),
        dim_(kv.dim),
        products_(kv.dim) {}

  void run() {
    const long strips = ceil_div(columns_.size(), kStripColumns);
    load_queries(strips * kStripColumns);
    const Range keys{oldest_of(0), newest_of(columns_.size() - 1) + 1};
    for (long first = keys.begin / kRun * kRun; first < keys.end; first += kBlockKeys) {
      load_block(first, keys);
      for (long strip = 0; strip < strips; strip++) {
        const long next = first + kBlockKeys, share = ceil_div(kBlockKeys, strips);
        keys_.prefetch(head_,
                       {next + strip * share, std::min(next + (strip + 1) * share, keys.end)});
        attend(strip * kStripColumns, first);
      }
    }
    store_outputs();
  }

 private:
  using T = typename Keys::Element;
  using Products = typename Keys::Products;
  static constexpr long kColumns = Products::kColumns;

  float* head_of(Rows rows, long column) const {
    column += columns_.begin;
    return rows[column / group_] + (head_ * group_ + column % group_) * dim_;
  }
  long oldest_of(long column) const { return oldest_[column]; }
  long newest_of(long column) const { return newest_[column]; }
  Strip<Line> output_lines() { return {outputs_t_, dim_}; }

  // Columns past the end repeat the last one.
  void load_queries(long padded_columns) {
    float room[kMaxHeadDim];
    long last_row = 0;  // that the column before sees in its run
    for (long column = 0; column < padded_columns; column++) {
      const long source = std::min(column, columns_.size() - 1);
      const float* query = as_keys_are<T>(head_of(queries_.in, source), dim_, room);
      products_.load_query(column, query, queries_.scale * kLog2e);
      const long row = (columns_.begin + source) / group_;
      last_row = queries_.end_of_run(std::max(row, last_row));
      positions_[column] = queries_.first_position + row;
      newest_[column] =
          std::min(queries_.first_position + last_row + queries_.ahead, queries_.end - 1);
      oldest_[column] = queries_.reach.oldest(positions_[column]);
      maxima_[column] = kLowestScore;
      totals_[column] = 0;
    }
  }

  void load_block(long first, Range wanted) {
    KvBlock<T> block;
    block.count = round_up(std::min(kBlockKeys, wanted.end - first), kRun);
    keys_.find(block, head_, first, wanted);
    products_.load_block(block);
  }

  // Adds the loaded block, which starts at position `first`, to the strip that starts at `column`.
  void attend(long column, long first) {
    const long visible = std::min(kBlockKeys, newest_of(column + kStripColumns - 1) + 1 - first);
    if (visible <= 0 || first + kBlockKeys <= oldest_of(column)) return;
    const bool begun = first > oldest_of(column);
    const long keys = round_up(visible, Products::kKeyStep);
    const Strip<Line> scores{scores_, kBlockKeys};
    products_.score(column, keys, scores);
    for (int lane = 0; lane < kStripColumns; lane += kLanes) {
      soften(scores.at(0, lane), column + lane, first, keys, begun);
    }
    products_.add_values(keys, {scores_, kBlockKeys}, {output_lines().line(0, column), dim_},
                         begun);
  }

  // Of `count` lines, in four chains that do not wait for each other.
  INLINE static F32 highest_of(const float* scores, long count) {
    F32 highest[4];
    UNROLL for (F32& each : highest) each = splat(kLowestScore);
    for (long key = 0; key + 3 < count; key += 4) {
      UNROLL for (int i = 0; i < 4; i++) {
        highest[i] = max(highest[i], load(scores + (key + i) * kPanelColumns));
      }
    }
    for (long key = count / 4 * 4; key < count; key++) {
      highest[0] = max(highest[0], load(scores + key * kPanelColumns));
    }
    return max(max(highest[0], highest[1]), max(highest[2], highest[3]));
  }

  // Turns one vector of columns' scores into weights, in place, and rescales what came before.
  void soften(float* scores, long column, long first, long keys, bool begun) {
    auto score = [&](long key) { return scores + key * kPanelColumns; };
    keys_.add_bias(scores, keys, positions_[column] - first);
    for (long key = std::max(0L, newest_of(column) + 1 - first); key < keys; key++) {
      const auto hidden = read<I32>(newest_ + column) < static_cast<int>(first + key);
      store(score(key), hidden ? splat(-kInfinity) : load(score(key)));
    }
    for (int key = 0; key < std::min(keys, oldest_of(column + kLanes - 1) - first); key++) {
      const auto hidden = read<I32>(oldest_ + column) > static_cast<int>(first) + key;
      store(score(key), hidden ? splat(-kInfinity) : load(score(key)));
    }
    const F32 before = load(maxima_ + column);
    const F32 highest = highest_of(scores, keys);
    const F32 maximum = highest > before + kMaximumLag ? highest : before;
    const F32 shrink = exp2(before - maximum);
    const F32 total = products_.weigh(scores, column % kStripColumns, keys, highest, maximum);
    store(maxima_ + column, maximum);
    store(totals_ + column, load(totals_ + column) * shrink + total);
    if (!begun || max_of(maximum - before) == 0) return;
    float* output = output_lines().at(0, column);
    for (long d = 0, dim = dim_; d < dim; d++, output += kPanelColumns) {
      store(output, load(output) * shrink);
    }
  }

  void store_outputs() {
    for (long column = 0; queries_.sinks && column < columns_.size(); column++) {
      const long head = head_ * group_ + (columns_.begin + column) % group_;
      totals_[column] += sink_weight(queries_.sinks, head, maxima_[column]);
    }
    for (long column = 0; column < columns_.size(); column += kLanes) {
      const F32 share = 1 / load(totals_ + column);
      const long count = std::min<long>(kLanes, columns_.size() - column);
      float* to[kLanes];
      for (long i = 0; i < count; i++) to[i] = head_of(queries_.out, column + i);
      for (long d = 0; d < dim_; d += kLanes) {
        F32 square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) {
          square[i] = load(output_lines().at(d + i, column)) * share;
        }
        transpose(square);
        for (long i = 0; i < count; i++) store(to[i] + d, square[i]);
      }
    }
  }

  const Keys& keys_;
  const Queries& queries_;
  const long head_;
  const Range columns_;
  const long group_, dim_;
  Products products_;
  Line outputs_t_[kColumns / kPanelColumns * kWideHeadDim];  // [panel, dim]
  Line scores_[2 * kBlockKeys];                              // [panel, key]
  alignas(64) float maxima_[kColumns], totals_[kColumns];
  alignas(64) int32_t positions_[kColumns], oldest_[kColumns], newest_[kColumns];
};

// All threads finish one KV head before the next, so that it stays in cache. The longest tiles go
// first, so that the threads end together.
template <class T>
void prefill_attention(const KernelContext& context, LayerTable table, const Queries& queries) {
  const CachedKeys<T> keys{context.kv, table};
  const long columns = queries.in.count * (queries.in.width / context.kv.dim / context.kv.heads);
  // Narrower tiles, if that gives every thread as many.
  const long sharing = ceil_div(context.pool.width(), std::max(1L, context.heads.size()));
  const long most = ProductsFor<T>::kColumns / ceil_div(context.kv.dim, kWideHeadDim);
  const long tiles = round_up(ceil_div(columns, most), sharing);
  const long width = round_up(ceil_div(columns, tiles), kStripColumns);
  context.pool.run(context.heads.size() * tiles, 1, [&](Range task) {
    const long head = context.heads.begin + task.begin / tiles;
    const long begin = (tiles - 1 - task.begin % tiles) * width;
    const Range tile{begin, std::min(columns, begin + width)};
    if (tile.size() > 0) QueryTile(context.kv, keys, queries, head, tile).run();
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
