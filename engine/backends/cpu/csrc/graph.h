// The elastic static graph: a model's ops, recorded once.
//
// Row counts, positions and tables are run-time arguments, and a Workspace holds the buffers. So no
// length or batch size causes a rebuild, and a run allocates nothing.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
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

// A row-wise op's arguments by name. One that is not given is std::monostate.
using NamedArguments = std::map<std::string, std::variant<std::monostate, Value, Vector, float>>;

class Workspace;

// Each method appends an op, and throws std::invalid_argument if its shapes do not fit. Weights
// must outlive the graph.
class Graph {
 public:
  Graph(const Kernels& kernels, std::vector<Buffer> buffers, long layers, long kv_heads,
        long head_dim);

  // Gives a cache layer a shape of its own, for the ops that are appended later.
  void set_shape(long layer, long heads, long dim);

  // Any op of Kernels::rowwise.
  void rowwise(const std::string& op, Value out, const NamedArguments& arguments);
  bool has_rowwise(const std::string& op) const { return find_rowwise(op) != nullptr; }

  void embed(Value out, Weight table);
  void linear(Value out, Value x, Weight weight, std::optional<Vector> bias,
              std::optional<Value> residual);
  // Stands for two ops: a linear into `both`, and silu_mul or gelu_mul of its halves. All is done
  // in the second, and `both` may be left unwritten.
  void gated_linear(Value out, Value both, Value x, Weight weight, std::optional<Vector> bias,
                    bool gelu);
  // Stands for a linear and then gelu or tanh_gelu, in the same way.
  void gelu_linear(Value out, Value x, Weight weight, std::optional<Vector> bias, bool approximate);
  void add_lora(Value y, Value x, std::vector<LoraTerm> lora);
  void route(Value out, Value logits, long count, bool normalize, std::optional<Vector> scales);
  void sigmoid_route(Value out, Value logits, long count, bool normalize,
                     std::optional<Vector> bias, long groups, long top_groups);
  void experts(Value out, Value x, Value routes, std::vector<Weight> gate_up,
               std::vector<Weight> down, const std::string& activation,
               std::optional<Vector> gate_up_bias, std::optional<Vector> down_bias,
               bool weighs_inputs);
  void rope_angles(Value out, Vector frequencies, float magnitude);
  void rope(Value out, Value x, Value angles, bool interleaved, long head_dim);
  void store_kv(Value keys, Value values, long layer);
  void attention(Value out, Value queries, long layer, float scale, long window, bool chunked,
                 std::optional<Vector> sinks, std::optional<Value> both_ways);
  void cross_attention(Value out, Value queries, long layer, float scale, long keys);
  void sigmoid_mul(Value out, Value gate, Value x);
  void gather_columns(Value out, Value x, long run, std::vector<long> order);
  void causal_conv(Value out, Value x, Vector weight, std::optional<Vector> bias, long state);
  void gated_delta_rule(Value out, Value queries, Value keys, Value values, Value dt, Value beta,
                        Vector a_log, Vector dt_bias, long key_heads, bool tiled, long state);
  void selective_scan(Value out, Value queries, Value keys, Value values, Value dt, Vector a_log,
                      Vector dt_bias, Vector skip, long key_heads, long state);
  void sample_rows(Value out, Value x);
  void sample(Value logits);

  void add_rows(Value out, Value x, Vector table, Value indices);
  void add_features(Value out, Value x, Value features, Value mask, bool replaces);
  void self_attention(Value out, Value queries, Value keys, Value values, float scale, long window,
                      bool causal, std::optional<Vector> bias, std::optional<Value> key_counts);
  void mean_rows(Value out, Value x);

 private:
  friend class Workspace;
  using Op = std::function<void(const KernelContext&, const Workspace&)>;

  // `values` are all the op's operands. They must have the same rows.
  void add(const std::vector<Value>& values, bool shapes_fit, Op op);
  const RowwiseKernel* find_rowwise(const std::string& op) const;
  KvShape shape_of(long layer) const;
  // Notes that an op reads and writes these floats of a state slot.
  void use_state(long offset, long floats);
  bool sampled(Value value) const { return buffers_.at(value.buffer).extent == Extent::kSamples; }
  bool has_every_row(Value value) const {
    return buffers_.at(value.buffer).extent == Extent::kBatch;
  }
  // Whether an option that has one number for each of the batch's rows fits.
  bool absent_or_column(const std::optional<Value>& value) const {
    return !value || (value->width == 1 && has_every_row(*value));
  }

  const Kernels& kernels_;
  const std::vector<Buffer> buffers_;
  const long layers_, kv_heads_, head_dim_;
  std::map<long, KvShape> shapes_;
  long widest_head_ = head_dim_, state_floats_ = 0;
  std::vector<Op> ops_;
  std::vector<MixtureShape> mixtures_;
  long vocabulary_ = 0, widest_input_ = 0, query_heads_ = 0;
  long cross_keys_ = 0;  // positions that every sequence's table must cover
};

}  // namespace kvrelay
