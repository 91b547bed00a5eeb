// The kernels as a table of functions. kernels/build.cpp is compiled into one per instruction set.
// engine/backends/reference/ops.py says what each computes.
#pragma once

#include <vector>

#include "pool.h"
#include "recurrence.h"
#include "rowwise_kernel.h"
#include "scratch.h"
#include "types.h"

namespace kvrelay {

// What every kernel may use. Row 0 of its operands is row `first_row` of the batch.
struct KernelContext {
  Pool& pool;
  const Batch& batch;
  const KvCache& kv;
  long first_row;
  Range heads;  // the KV heads that attention covers
  void* scratch;
};

// `bias`, `scales`, `sinks` and `residual.data` may be null.
struct Kernels {
  std::span<const RowwiseKernel> rowwise;  // found by name. They are listed in kernels/rowwise.h.
  void (*embed)(const KernelContext&, Rows out, const Weight& table);
  void (*linear)(const KernelContext&, Rows out, Rows x, const Weight&, const float* bias,
                 Rows residual);
  // A linear and then silu_mul or gelu_mul of its halves. `both` is room for those, if need be.
  void (*gated_linear)(const KernelContext&, Rows out, Rows both, Rows x, const Weight&,
                       const float* bias, Gate);
  void (*gelu_linear)(const KernelContext&, Rows out, Rows x, const Weight&, const float* bias,
                      Gelu);
  void (*add_lora)(const KernelContext&, Rows y, Rows x, Lora);
  void (*route)(const KernelContext&, Rows out, Rows logits, bool normalize, const float* scales);
  void (*sigmoid_route)(const KernelContext&, Rows out, Rows logits, const SigmoidRouting&);
  void (*experts)(const KernelContext&, Rows out, Rows x, Rows routes, Experts gate_up,
                  Experts down, const ExpertOptions&);
  void (*rope_angles)(const KernelContext&, Rows out, const float* frequencies, float magnitude);
  void (*rope)(const KernelContext&, Rows out, Rows x, Rows angles, bool interleaved, long dim);
  void (*store_kv)(const KernelContext&, Rows keys, Rows values, long layer);
  // `both_ways` has all of the batch's rows, or null for its data.
  void (*attention)(const KernelContext&, Rows out, Rows queries, long layer, float scale, Reach,
                    const float* sinks, Rows both_ways);
  void (*sigmoid_mul)(const KernelContext&, Rows out, Rows gate, Rows x);
  void (*gather_columns)(const KernelContext&, Rows out, Rows x, std::span<const long> order);
  void (*causal_conv)(const KernelContext&, Rows out, Rows x, Vector weight, const float* bias,
                      long state);
  void (*gated_delta_rule)(const KernelContext&, Rows out, const Recurrence&);
  void (*selective_scan)(const KernelContext&, Rows out, const Recurrence&);
  void (*sample)(const KernelContext&, Rows logits);
  void (*add_rows)(const KernelContext&, Rows out, Rows x, Vector table, Rows indices);
  void (*add_features)(const KernelContext&, Rows out, Rows x, Rows features, Rows mask,
                       bool replaces);
  // `keys` and `values` have all of the batch's rows, and so has the `x` of mean_rows.
  void (*self_attention)(const KernelContext&, Rows out, Rows queries, Rows keys, Rows values,
                         const SelfAttention&);
  void (*mean_rows)(const KernelContext&, Rows out, Rows x);
};

struct Build {
  const char* name;
  const Kernels* kernels;
};

// The builds that this CPU can run, fastest first.
const std::vector<Build>& supported_builds();

}  // namespace kvrelay
