// Attention for sequences that have a few queries each. This is bound by reading the KV.
//
// A task is one split of one sequence's KV head, for all its rows and query heads, so each key is
// read once. The splits are merged afterwards. They depend on a row's position alone, so a result
// never depends on the batch, on the threads, or on the rows that are verified beside it.
#pragma once

#include "runs.h"

namespace kvrelay::KVRELAY_BUILD {

// The order in which a thread reads one split: each run through all its heads, which lie side by
// side in a page. Head by head, the jumps from page to page would cost up to a fifth of the speed.
struct Walk {
  struct Place {
    long position, head;
  };
  Range positions, heads;

  Place first() const { return {positions.begin, heads.begin}; }
  bool has(Place place) const { return place.position < positions.end; }
  Place after(Place place) const {
    if (place.head + 1 < heads.end) return {place.position, place.head + 1};
    return {place.position + kRun, heads.begin};
  }
  // What to prefetch. Near the end, that is where the next task begins: at the next heads, or else
  // in the next split of a sequence of `length` positions.
  Place ahead_of(Place place, long all_heads, long length) const {
    const Place later = after(after(place));
    if (has(later)) return later;
    if (later.head + heads.size() < all_heads) return {positions.begin, later.head + heads.size()};
    return {std::min(later.position, (length - 1) / kRun * kRun), later.head - heads.begin};
  }
};

template <class T>
class DecodeAttention {
 public:
  // `out` and `queries` hold `rows` of the batch.
  DecodeAttention(const KernelContext& context, Range rows, Rows out, Rows queries, long layer,
                  float scale, Reach reach, const float* sinks)
      : context_(context),
        batch_(context.batch),
        kv_(context.kv),
        rows_(rows),
        sequences_{batch_.sequence_of(rows.begin), batch_.sequence_of(rows.end - 1) + 1},
        out_(out),
        queries_(queries),
        layer_(layer),
        reach_(reach),
        sinks_(sinks),
        scale_(scale * kLog2e),
        group_(queries.width / kv_.dim / kv_.heads) {
    for (long sequence = sequences_.begin; sequence < sequences_.end; sequence++) {
      for_bundles(sequence, [&](const Bundle& b) { splits_ = std::max(splits_, b.splits.size()); });
    }
  }

  void run() const {
    const Range heads = context_.heads;
    context_.pool.run(sequences_.size() * splits_ * heads.size(), 16, [&](Range tasks) {
      for (long task = tasks.begin; task < tasks.end;) {
        const long piece = task / heads.size(), first = heads.begin + task % heads.size();
        const Range some{first, std::min(heads.end, first + tasks.end - task)};
        for_bundles(sequences_.begin + piece / splits_, [&](const Bundle& bundle) {
          if (piece % splits_ < bundle.splits.size()) attend(bundle, some, piece % splits_);
        });
        task += some.size();
      }
    });
    for_rows(context_, rows_.size(), [&](long r) {
      const long row = rows_.begin + r;
      for_bundles(batch_.sequence_of(row), [&](const Bundle& bundle) {
        if (!bundle.rows.contains(row)) return;
        for (long head = heads.begin; head < heads.end; head++) {
          for (long member = 0; member < group_; member++) merge(bundle, row, head, member);
        }
      });
    });
  }

 private:
  // Rows of one sequence that cut it alike, at the multiples of `span`. That is all its rows, but
  // for the one step in hundreds at which the span grows.
  struct Bundle {
    long sequence;
    Range rows;
    long span;
    Range splits;
  };

  Range seen_by(long sequence, long row) const {
    const long position = batch_.position(sequence, row);
    return {reach_.oldest(position), reach_.end(position)};
  }
  // One split is kept in hand, since a window does not start at a multiple of the span.
  long span_of(long sequence, long row) const {
    const long positions = seen_by(sequence, row).size() + kMaxDecodeRows;
    return std::max(4L * kRun, round_up(ceil_div(positions, kMaxSplits - 1), kRun));
  }

  template <class Body>
  void for_bundles(long sequence, const Body& body) const {
    const long end = std::min<long>(rows_.end, batch_.starts[sequence + 1]);
    for (long row = std::max<long>(rows_.begin, batch_.starts[sequence]); row < end;) {
      const long first = row++, span = span_of(sequence, first);
      while (row < end && span_of(sequence, row) == span) row++;
      const Range splits{seen_by(sequence, first).begin / span,
                         ceil_div(seen_by(sequence, row - 1).end, span)};
      body(Bundle{sequence, {first, row}, span, splits});
    }
  }

  // The first of [row, member].
  Partial partials_of(const Bundle& bundle, long head, long split) const {
    const Partial first{static_cast<float*>(context_.scratch), kv_.dim};
    const long earlier = (bundle.rows.begin - rows_.begin) * kv_.heads * splits_;
    return first + (earlier + (head * splits_ + split) * bundle.rows.size()) * group_;
  }
  float* head_of(Rows all, long row, long head, long member) const {
    return all[row - rows_.begin] + (head * group_ + member) * kv_.dim;
  }

  void begin_partials(const Bundle& bundle, long head, long split) const {
    for (long i = 0; i < bundle.rows.size() * group_; i++) {
      const Partial partial = partials_of(bundle, head, split) + i;
      const float* query = head_of(queries_, bundle.rows.begin + i / group_, head, i % group_);
      RunArithmetic<T>::load_query(query, scale_, partial);
      std::fill_n(partial.output, kv_.dim, 0.0f);
      partial.maximum() = kLowestScore;
      store(partial.totals(), F32{});
    }
  }

  void attend(const Bundle& bundle, Range heads, long split) const {
    const Range earliest = seen_by(bundle.sequence, bundle.rows.begin);
    const Range latest = seen_by(bundle.sequence, bundle.rows.end - 1);
    const long start = (bundle.splits.begin + split) * bundle.span;
    const Range positions{std::max(start, earliest.begin / kRun * kRun),
                          std::min(start + bundle.span, latest.end)};
    const Walk walk{positions, heads};
    const LayerTable table = batch_.layer_table(bundle.sequence, layer_, kv_);
    auto run_at = [&](Walk::Place place) {
      const T* keys = kv_.key<T>(table, place.head, place.position);
      return KvRun<T>{keys, keys + kv_.key_to_value(), kv_.dim, kv_.width(), {0, kRun}};
    };
    for (Walk::Place place = walk.first(); walk.has(place); place = walk.after(place)) {
      if (place.position == positions.begin) begin_partials(bundle, place.head, split);
      const KvRun<T> run = run_at(place);
      const KvRun<T> later = run_at(walk.ahead_of(place, kv_.heads, latest.end));
      const Partial partials = partials_of(bundle, place.head, split);
      if (latest.begin <= place.position && place.position + kRun <= earliest.end) {
        RunAttention(run, later, bundle.rows.size() * group_).add_to(partials);
      } else {
        attend_row_by_row(bundle, place.position, run, later, partials);
      }
    }
  }

  // For a run of which the rows see different parts.
  void attend_row_by_row(const Bundle& bundle, long position, KvRun<T> run, const KvRun<T>& later,
                         Partial partials) const {
    for (long r = 0; r < bundle.rows.size(); r++) {
      const Range seen = seen_by(bundle.sequence, bundle.rows.begin + r);
      run.seen = {std::max(0L, seen.begin - position), std::min<long>(kRun, seen.end - position)};
      if (run.seen.size() > 0) RunAttention(run, later, group_).add_to(partials + r * group_);
    }
  }

  void merge(const Bundle& bundle, long row, long head, long member) const {
    const long splits = bundle.splits.size(), query = (row - bundle.rows.begin) * group_ + member;
    auto partial = [&](long split) { return partials_of(bundle, head, split) + query; };
    float maximum = kLowestScore, weights[kMaxSplits];
    for (long s = 0; s < splits; s++) maximum = std::max(maximum, partial(s).maximum());
    F32 totals{};
    for (long s = 0; s < splits; s++) {
      weights[s] = exp2(splat(partial(s).maximum() - maximum))[0];
      totals = multiply_add(totals, splat(weights[s]), load(partial(s).totals()));
    }
    const float total = sum_of(totals) + sink_weight(sinks_, head * group_ + member, maximum);
    float* to = head_of(out_, row, head, member);
    for (long d = 0; d < kv_.dim; d += kLanes) {
      F32 sum{};
      for (long s = 0; s < splits; s++) {
        sum = multiply_add(sum, splat(weights[s]), load(partial(s).output + d));
      }
      store(to + d, sum / total);
    }
  }

  const KernelContext& context_;
  const Batch& batch_;
  const KvCache& kv_;
  const Range rows_, sequences_;
  const Rows out_, queries_;
  const long layer_;
  const Reach reach_;
  const float* const sinks_;
  const float scale_;
  const long group_;
  long splits_ = 0;  // the most that any bundle has
};

}  // namespace kvrelay::KVRELAY_BUILD
