#include "workspace.h"

#include <sys/mman.h>

namespace kvrelay {
namespace {

// Each pass has new buffers. Faulting in the large ones by small pages would slow a fast CPU.
constexpr long kHugePage = 2 << 20, kHugeBytes = 4 * kHugePage;

bool within(Range range, long size) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= size;
}

bool all_below(const int32_t* values, long count, long limit) {
  return std::all_of(values, values + count, [=](int32_t x) { return 0 <= x && x < limit; });
}

void require_states(const Batch& batch, long floats) {
  const States& states = batch.states;
  require(floats <= states.floats, "the batch's states do not fit the graph");
  require(all_below(states.sources, batch.sequences, states.slots) &&
              all_below(states.targets, batch.rows(), states.slots),
          "a state slot is missing");
  for (long s = 0; s < batch.sequences; s++) {
    require(states.targets[batch.starts[s + 1] - 1], "a sequence has no slot for its last state");
  }
}

}  // namespace

Workspace::Workspace(const Graph& graph, Pool& pool, Capacity capacity)
    : graph_(graph), pool_(pool), capacity_(capacity) {
  for (const Buffer& buffer : graph.buffers_) {
    const long rows = buffer.extent == Extent::kBatch  ? capacity.rows
                      : buffer.extent == Extent::kTile ? capacity.tile_rows
                                                       : capacity.samples;
    const long stride = padded_width(buffer.width);
    auto* data = static_cast<float*>(allocate(rows * stride * sizeof(float)));
    buffers_.push_back({data, rows, buffer.width, stride});
  }
  const long rows = std::max(capacity.tile_rows, capacity.samples);
  const long decode_rows = std::min(capacity.rows, capacity.sequences * kMaxDecodeRows);
  long bytes =
      std::max(linear_scratch_bytes(rows, graph.widest_input_),
               attention_scratch_bytes(decode_rows, graph.query_heads_, graph.widest_head_));
  for (const MixtureShape& shape : graph.mixtures_) {
    bytes = std::max(bytes, MixtureScratch(shape, rows).bytes);
  }
  scratch_ = allocate(bytes);
}

void* Workspace::allocate(long bytes) {
  Line* lines = memory_.emplace_back(new Line[ceil_div(bytes, sizeof(Line))]).get();
  if (bytes >= kHugeBytes) {  // a wish, which not every kernel grants
    const long first = round_up(reinterpret_cast<long>(lines), kHugePage);
    madvise(reinterpret_cast<void*>(first), (bytes / kHugePage - 1) * kHugePage, MADV_HUGEPAGE);
  }
  return lines;
}

void Workspace::load(const Batch& batch, const KvCache& kv) {
  batch_.reset();
  // An encoder has no layers to cache. It is given an empty cache, for the heads' shape and type.
  const bool is_cached = graph_.layers_ > 0;
  const bool layers_fit = kv.layers > 0 && kv.layers <= graph_.layers_ &&
                          batch.table_columns == ceil_div(graph_.layers_, kv.layers);
  require((layers_fit || !is_cached) && kv.heads == graph_.kv_heads_ &&
              kv.dim == graph_.head_dim_ && kv.unit_positions > 0 && kv.unit_positions % kRun == 0,
          "the KV cache does not fit the graph");
  for (const auto& [layer, shape] : graph_.shapes_) {
    const long size = shape.heads * 2 * kv.unit_positions * kv.as(shape).width();
    require(size <= (kv.layers - layer % kv.layers) * kv.layer_size, "a layer overruns its page");
  }
  require(batch.rows() <= capacity_.rows && batch.sequences <= capacity_.sequences &&
              batch.samples <= capacity_.samples,
          "the batch is larger than the workspace");
  require(batch.starts[0] == 0, "the first sequence must start at row 0");
  for (long s = 0; s < batch.sequences; s++) {
    require(batch.starts[s] < batch.starts[s + 1] && batch.firsts[s] >= 0, "a sequence is empty");
    if (!is_cached) continue;
    const long end = std::max(batch.position(s, batch.starts[s + 1]), graph_.cross_keys_);
    const long blocks = ceil_div(end, kv.unit_positions);
    const long units = blocks * batch.table_columns;
    require(units <= batch.table_width && all_below(batch.table(s), units, kv.units),
            "a sequence lies outside the KV cache");
  }
  require(!graph_.vocabulary_ || all_below(batch.tokens, batch.rows(), graph_.vocabulary_),
          "a token is outside the vocabulary");
  require(all_below(batch.sample_rows, batch.samples, batch.rows()), "a sampled row is missing");
  if (graph_.state_floats_) require_states(batch, graph_.state_floats_);
  batch_ = batch;
  kv_ = kv;
}

void Workspace::run(Range ops, Range rows, Range heads) {
  require(batch_.has_value(), "no batch is loaded");
  require(
      within(ops, graph_.ops_.size()) && within(rows, batch_->rows()) && within(heads, kv_.heads),
      "a range is out of bounds");
  rows_ = rows;
  const KernelContext context{pool_, *batch_, kv_, rows.begin, heads, scratch_};
  for (long op = ops.begin; op < ops.end; op++) graph_.ops_[op](context, *this);
}

Rows Workspace::operator[](Value value) const {
  const Rows& all = buffers_[value.buffer];
  const Extent extent = graph_.buffers_[value.buffer].extent;
  const long first = extent == Extent::kBatch ? rows_.begin : 0;
  const long count = extent == Extent::kSamples ? batch_->samples : rows_.size();
  require(first + count <= all.count, "more rows than a tile holds");
  return {all[first] + value.column, count, value.width, all.stride};
}

}  // namespace kvrelay
