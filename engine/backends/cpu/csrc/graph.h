// The elastic static graph: a model's ops, recorded once.
//
// Row counts, positions and tables are run-time arguments, and a Workspace holds the buffers. So no
// length or batch size causes a rebuild, and a run allocates nothing.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// Which rows a buffer holds: all the batch's, those being run, or those that are sampled.
enum class Extent { kBatch, kTile, kSamples };

struct Buffer {
  long width;
  Extent extent;
};

// Some columns of a buffer.
struct Value {
  size_t buffer;
  long column, width;
};

class Workspace;

// Each method appends an op, and throws std::invalid_argument if its shapes do not fit. Weights
// must outlive the graph.
class Graph {
 public:
  Graph(const Kernels& kernels, std::vector<Buffer> buffers, long layers, long kv_heads,
        long head_dim);

  void embed(Value out, Weight table);
  void rms_norm(Value out, Value x, Vector weight, float eps);
  void linear(Value out, Value x, Weight weight, std::optional<Vector> bias,
              std::optional<Value> residual);
  // Stands for two ops: a linear into `both`, and silu_mul or gelu_mul of its halves. All is done
  // in the second, and `both` may be left unwritten.
  void gated_linear(Value out, Value both, Value x, Weight weight, std::optional<Vector> bias,
                    bool gelu);
  void scale_add(Value out, Value x, float factor, std::optional<Value> residual);
  void silu_mul(Value out, Value gate, Value up);
  void gelu_mul(Value out, Value gate, Value up);
  void route(Value out, Value logits, long count, bool normalize);
  void experts(Value out, Value x, Value routes, std::vector<Weight> gate_up,
               std::vector<Weight> down);
  void rope_angles(Value out, Vector frequencies, float magnitude);
  void rope(Value out, Value x, Value angles, bool interleaved);
  void store_kv(Value keys, Value values, long layer);
  void attention(Value out, Value queries, long layer, float scale, long window);
  void sample_rows(Value out, Value x);
  void sample(Value logits);

 private:
  friend class Workspace;
  using Op = std::function<void(const KernelContext&, const Workspace&)>;

  // `values` are all the op's operands. They must have the same rows.
  void add(std::initializer_list<Value> values, bool shapes_fit, Op op);
  void require_kernel_for(const Weight& weight) const;
  bool sampled(Value value) const { return buffers_.at(value.buffer).extent == Extent::kSamples; }

  const Kernels& kernels_;
  const std::vector<Buffer> buffers_;
  const long layers_, kv_heads_, head_dim_;
  std::vector<Op> ops_;
  std::vector<MixtureShape> mixtures_;
  long vocabulary_ = 0, widest_input_ = 0, query_heads_ = 0;
};

}  // namespace kvrelay
