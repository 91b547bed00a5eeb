// The activations of one pass or one decode node, and the running of a graph over them.
#pragma once

#include <stdexcept>

#include "graph.h"

namespace kvrelay {

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// The most that a workspace takes.
struct Capacity {
  long rows, tile_rows, sequences, samples;
};

class Workspace {
 public:
  // The graph must be complete. Memory is touched only as batches use it.
  Workspace(const Graph& graph, Pool& pool, Capacity capacity);
  Workspace(const Workspace&) = delete;

  // Checks that no kernel would leave its arrays, so that a bad batch is an exception and never
  // corrupts memory. Both must stay as they are until the next load.
  void load(const Batch& batch, const KvCache& kv);

  // Runs some ops over some of the loaded batch's rows. Attention covers only `heads`.
  void run(Range ops, Range rows, Range heads);

  Rows buffer(size_t index) const { return buffers_.at(index); }
  // The rows of `value` that are being run.
  Rows operator[](Value value) const;
  // All of the batch's rows of a value whose buffer holds them.
  Rows every_row(Value value) const {
    const Rows& all = buffers_[value.buffer];
    return {all.data + value.column, batch_->rows(), value.width, all.stride};
  }
  // The scratch is sized for one tile, even when an op's operands hold the whole batch.
  void require_scratch_for(Rows x) const {
    require(x.count <= std::max(capacity_.tile_rows, capacity_.samples), "too many rows at once");
  }

 private:
  void* allocate(long bytes);

  const Graph& graph_;
  Pool& pool_;
  const Capacity capacity_;
  std::vector<std::unique_ptr<Line[]>> memory_;
  std::vector<Rows> buffers_;
  void* scratch_;
  std::optional<Batch> batch_;
  KvCache kv_{};
  Range rows_{};
};

}  // namespace kvrelay
