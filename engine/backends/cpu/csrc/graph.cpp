#include "graph.h"

#include "workspace.h"

namespace kvrelay {
namespace {

using GivenArgument = NamedArguments::mapped_type;

// Whether `given` can serve for an argument of the type that `blank` has.
bool has_type(const GivenArgument& given, const RowwiseArgument& blank) {
  if (std::holds_alternative<Vector>(blank)) return std::holds_alternative<Vector>(given);
  if (std::holds_alternative<OptionalVector>(blank)) {
    return std::holds_alternative<Vector>(given) || std::holds_alternative<std::monostate>(given);
  }
  if (std::holds_alternative<float>(blank)) return std::holds_alternative<float>(given);
  if (std::holds_alternative<std::monostate>(given)) {
    return std::holds_alternative<OptionalRows>(blank);
  }
  return std::holds_alternative<Value>(given);
}

// What the kernel gets for `given`, over the rows that are being run.
RowwiseArgument resolve(const GivenArgument& given, const RowwiseArgument& blank,
                        const Workspace& w) {
  if (const auto* vector = std::get_if<Vector>(&given)) {
    if (std::holds_alternative<OptionalVector>(blank)) return OptionalVector{*vector};
    return *vector;
  }
  if (const auto* number = std::get_if<float>(&given)) return *number;
  const auto* value = std::get_if<Value>(&given);
  if (!value) return blank;
  if (std::holds_alternative<OptionalRows>(blank)) return OptionalRows{w[*value]};
  return w[*value];
}

// The context for a layer whose view of the cache is `kv`. It covers the same share of the heads.
KernelContext on_layer(const KernelContext& c, const KvCache& kv) {
  const Range heads{c.heads.begin * kv.heads / c.kv.heads, c.heads.end * kv.heads / c.kv.heads};
  return {c.pool, c.batch, kv, c.first_row, heads, c.scratch};
}

const float* data_of(const std::optional<Vector>& vector) {
  return vector ? vector->data : nullptr;
}
bool absent_or_of(const std::optional<Vector>& vector, long size) {
  return !vector || vector->size == size;
}

Activation activation_named(const std::string& name) {
  if (name == "gelu") return Activation::kGelu;
  if (name == "clamped_swiglu") return Activation::kClampedSwiglu;
  require(name == "silu", "no activation has this name");
  return Activation::kSilu;
}

}  // namespace

Graph::Graph(const Kernels& kernels, std::vector<Buffer> buffers, long layers, long kv_heads,
             long head_dim)
    : kernels_(kernels),
      buffers_(std::move(buffers)),
      layers_(layers),
      kv_heads_(kv_heads),
      head_dim_(head_dim) {
  require(kv_heads > 0 && head_dim > 0 && head_dim % 16 == 0 && head_dim <= kMaxHeadDim,
          "the head size must be a multiple of 16, up to 512");
}

void Graph::set_shape(long layer, long heads, long dim) {
  require(heads > 0 && dim > 0 && dim % head_dim_ == 0 && dim <= kMaxHeadDim,
          "a layer's heads do not fit the cache's");
  shapes_[layer] = {heads, dim};
  widest_head_ = std::max(widest_head_, dim);
}

KvShape Graph::shape_of(long layer) const {
  return shapes_.contains(layer) ? shapes_.at(layer) : KvShape{kv_heads_, head_dim_};
}

void Graph::use_state(long offset, long floats) {
  require(offset >= 0 && floats > 0, "a state lies outside its slot");
  state_floats_ = std::max(state_floats_, offset + floats);
}

void Graph::add(const std::vector<Value>& values, bool shapes_fit, Op op) {
  require(shapes_fit, "an op's shapes do not fit");
  const Value first = values.front();
  for (const Value& value : values) {
    require(sampled(value) == sampled(first), "an op mixes batch rows and sampled rows");
    require(value.column >= 0 && value.width > 0 &&
                value.column + value.width <= buffers_[value.buffer].width,
            "a value lies outside its buffer");
  }
  ops_.push_back([first, op](const KernelContext& context, const Workspace& w) {
    if (w[first].count > 0) op(context, w);
  });
}

const RowwiseKernel* Graph::find_rowwise(const std::string& op) const {
  for (const RowwiseKernel& kernel : kernels_.rowwise) {
    if (op == kernel.op) return &kernel;
  }
  return nullptr;
}

void Graph::rowwise(const std::string& op, Value out, const NamedArguments& arguments) {
  const RowwiseKernel* kernel = find_rowwise(op);
  require(kernel && arguments.size() == kernel->count, "no kernel has this name and arguments");
  std::vector<GivenArgument> in_order;
  std::vector<Value> values{out};
  long vector_size = 0;
  bool fit = true;
  for (size_t i = 0; i < kernel->count; i++) {
    const auto found = arguments.find(kernel->names[i]);
    require(found != arguments.end() && has_type(found->second, kernel->blank[i]),
            "an argument is missing, or has the wrong type");
    const GivenArgument& given = found->second;
    in_order.push_back(given);
    if (const auto* value = std::get_if<Value>(&given)) {
      values.push_back(*value);
      fit = fit && value->width == out.width;
    }
    if (const auto* vector = std::get_if<Vector>(&given)) {
      if (!vector_size) vector_size = vector->size;
      fit = fit && vector->size > 0 && vector->size == vector_size && out.width % vector_size == 0;
    }
  }
  add(values, fit, [=](const KernelContext& c, const Workspace& w) {
    RowwiseArgument resolved[kMaxRowwiseArguments];
    for (size_t i = 0; i < kernel->count; i++)
      resolved[i] = resolve(in_order[i], kernel->blank[i], w);
    kernel->run(c, w[out], resolved);
  });
}

void Graph::embed(Value out, Weight table) {
  require(table.format != Format::kRotatedInt4, "rotated embeddings need 8 bits");
  vocabulary_ = vocabulary_ ? std::min(vocabulary_, table.outputs) : table.outputs;
  add({out}, out.width == table.inputs && !sampled(out),
      [=, this](const KernelContext& c, const Workspace& w) { kernels_.embed(c, w[out], table); });
}

void Graph::linear(Value out, Value x, Weight weight, std::optional<Vector> bias,
                   std::optional<Value> residual) {
  widest_input_ = std::max(widest_input_, x.width);
  const bool fit = x.width == weight.inputs && out.width == weight.outputs &&
                   (!bias || bias->size == out.width) && residual.value_or(out).width == out.width;
  add({out, x, residual.value_or(out)}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    w.require_scratch_for(w[x]);
    kernels_.linear(c, w[out], w[x], weight, bias ? bias->data : nullptr,
                    residual ? w[*residual] : Rows{});
  });
}

void Graph::gated_linear(Value out, Value both, Value x, Weight weight, std::optional<Vector> bias,
                         bool gelu) {
  widest_input_ = std::max(widest_input_, x.width);
  const bool fit = x.width == weight.inputs && both.width == weight.outputs &&
                   both.width == 2 * out.width && (!bias || bias->size == both.width);
  // The linear's place is kept, so that ops have the numbers that the program gives them.
  add({both}, fit, [](const KernelContext&, const Workspace&) {});
  add({out, both, x}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    w.require_scratch_for(w[x]);
    kernels_.gated_linear(c, w[out], w[both], w[x], weight, bias ? bias->data : nullptr,
                          gelu ? Gate::kGelu : Gate::kSilu);
  });
}

void Graph::gelu_linear(Value out, Value x, Weight weight, std::optional<Vector> bias,
                        bool approximate) {
  widest_input_ = std::max(widest_input_, x.width);
  const bool fit = x.width == weight.inputs && out.width == weight.outputs &&
                   (!bias || bias->size == out.width) && out.buffer != x.buffer;
  add({x}, fit, [](const KernelContext&, const Workspace&) {});  // as in gated_linear
  add({out, x}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    w.require_scratch_for(w[x]);
    kernels_.gelu_linear(c, w[out], w[x], weight, data_of(bias),
                         approximate ? Gelu::kTanh : Gelu::kErf);
  });
}

void Graph::add_lora(Value y, Value x, std::vector<LoraTerm> lora) {
  const bool fit = std::ranges::all_of(lora, [&](const LoraTerm& term) {
    return term.inputs == x.width && term.column >= 0 && term.column + term.outputs <= y.width;
  });
  add({y, x}, fit && !sampled(y), [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.add_lora(c, w[y], w[x], lora);
  });
}

void Graph::route(Value out, Value logits, long count, bool normalize,
                  std::optional<Vector> scales) {
  const bool fit =
      out.width == 2 * count && count <= logits.width && absent_or_of(scales, logits.width);
  add({out, logits}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.route(c, w[out], w[logits], normalize, data_of(scales));
  });
}

void Graph::sigmoid_route(Value out, Value logits, long count, bool normalize,
                          std::optional<Vector> bias, long groups, long top_groups) {
  const long experts = logits.width;
  const bool fit = out.width == 2 * count && count <= experts && experts <= kMaxSigmoidExperts &&
                   absent_or_of(bias, experts) && 0 < top_groups && top_groups <= groups &&
                   experts % groups == 0 && (top_groups == groups || experts >= 2 * groups);
  add({out, logits}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.sigmoid_route(c, w[out], w[logits], {normalize, data_of(bias), groups, top_groups});
  });
}

void Graph::experts(Value out, Value x, Value routes, std::vector<Weight> gate_up,
                    std::vector<Weight> down, const std::string& activation,
                    std::optional<Vector> gate_up_bias, std::optional<Vector> down_bias,
                    bool weighs_inputs) {
  auto alike = [](Experts all) {
    return std::ranges::all_of(all, [&](const Weight& w) {
      return w.format == all[0].format && w.outputs == all[0].outputs && w.inputs == all[0].inputs;
    });
  };
  require(!down.empty() && gate_up.size() == down.size() && alike(gate_up) && alike(down),
          "a layer's experts differ in number, shape or format");
  const bool fit = x.width == gate_up[0].inputs && gate_up[0].outputs == 2 * down[0].inputs &&
                   down[0].outputs == out.width && routes.width % 2 == 0 &&
                   absent_or_of(gate_up_bias, down.size() * gate_up[0].outputs) &&
                   absent_or_of(down_bias, down.size() * out.width);
  require(!weighs_inputs || !gate_up_bias, "experts whose inputs are weighed have no bias");
  const ExpertOptions options{activation_named(activation), data_of(gate_up_bias),
                              data_of(down_bias), weighs_inputs};
  add({out, x, routes}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    w.require_scratch_for(w[x]);
    kernels_.experts(c, w[out], w[x], w[routes], gate_up, down, options);
  });
  mixtures_.emplace_back(gate_up, down, routes.width / 2);
}

void Graph::rope_angles(Value out, Vector frequencies, float magnitude) {
  add({out}, out.width == 2 * frequencies.size && !sampled(out),
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.rope_angles(c, w[out], frequencies.data, magnitude);
      });
}

void Graph::rope(Value out, Value x, Value angles, bool interleaved, long head_dim) {
  const bool fit = out.width == x.width && angles.width <= head_dim && head_dim > 0 &&
                   x.width % head_dim == 0 && angles.width % 2 == 0;
  add({out, x, angles}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.rope(c, w[out], w[x], w[angles], interleaved, head_dim);
  });
}

void Graph::store_kv(Value keys, Value values, long layer) {
  const KvShape shape = shape_of(layer);
  const bool fit = keys.width == shape.heads * shape.dim && values.width == keys.width &&
                   !sampled(keys) && layer >= 0 && layer < layers_;
  add({keys, values}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    const KvCache kv = c.kv.as(shape);
    kernels_.store_kv(on_layer(c, kv), w[keys], w[values], layer);
  });
}

void Graph::attention(Value out, Value queries, long layer, float scale, long window, bool chunked,
                      std::optional<Vector> sinks, std::optional<Value> both_ways) {
  const KvShape shape = shape_of(layer);
  query_heads_ = std::max(query_heads_, queries.width / shape.dim);
  const bool fit = out.width == queries.width && out.width % (shape.heads * shape.dim) == 0 &&
                   !sampled(out) && layer >= 0 && layer < layers_ && window >= 0 &&
                   absent_or_of(sinks, queries.width / shape.dim) && absent_or_column(both_ways);
  add({out, queries, both_ways.value_or(out)}, fit,
      [=, this](const KernelContext& c, const Workspace& w) {
        const KvCache kv = c.kv.as(shape);
        const KernelContext own = on_layer(c, kv);
        if (!own.heads.size()) return;
        const Reach reach{window ? std::min<long>(window, INT32_MAX) : INT32_MAX, chunked};
        kernels_.attention(own, w[out], w[queries], layer, scale, reach, data_of(sinks),
                           both_ways ? w.every_row(*both_ways) : Rows{});
      });
}

void Graph::cross_attention(Value out, Value queries, long layer, float scale, long keys) {
  query_heads_ = std::max(query_heads_, queries.width / head_dim_);
  cross_keys_ = std::max(cross_keys_, keys);
  const bool fit = out.width == queries.width && out.width % (kv_heads_ * head_dim_) == 0 &&
                   !sampled(out) && layer >= 0 && layer < layers_ && !shapes_.contains(layer) &&
                   keys > 0 && keys < INT32_MAX;
  add({out, queries}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    const Reach reach{.size = INT32_MAX, .chunked = false, .fixed_end = keys};
    if (c.heads.size()) kernels_.attention(c, w[out], w[queries], layer, scale, reach, nullptr, {});
  });
}

void Graph::sigmoid_mul(Value out, Value gate, Value x) {
  const bool fit = out.width == x.width && (gate.width == x.width || gate.width == 1);
  add({out, gate, x}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.sigmoid_mul(c, w[out], w[gate], w[x]);
  });
}

void Graph::gather_columns(Value out, Value x, long run, std::vector<long> order) {
  auto is_inside = [&](long index) {
    return index >= kZeroColumns && (index + 1) * run <= x.width;
  };
  const bool fit = out.width == run * std::ssize(order) && std::ranges::all_of(order, is_inside);
  add({out, x}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.gather_columns(c, w[out], w[x], order);
  });
}

void Graph::sample_rows(Value out, Value x) {
  const Buffer& source = buffers_.at(x.buffer);
  const bool fit = sampled(out) && source.extent == Extent::kBatch && x.column == 0 &&
                   x.width == source.width && out.width == x.width;
  add({out}, fit, [=](const KernelContext& c, const Workspace& w) {
    for (long r = 0; r < c.batch.samples; r++) {
      std::copy_n(w.buffer(x.buffer)[c.batch.sample_rows[r]], x.width, w[out][r]);
    }
  });
}

void Graph::add_rows(Value out, Value x, Vector table, Value indices) {
  const bool fit = out.width == x.width && indices.width == 1 && x.width > 0 && table.size > 0 &&
                   table.size % x.width == 0;
  add({out, x, indices}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.add_rows(c, w[out], w[x], table, w[indices]);
  });
}

void Graph::add_features(Value out, Value x, Value features, Value mask, bool replaces) {
  const bool fit = out.width == x.width && features.width == x.width && mask.width == 1;
  add({out, x, features, mask}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.add_features(c, w[out], w[x], w[features], w[mask], replaces);
  });
}

void Graph::self_attention(Value out, Value queries, Value keys, Value values, float scale,
                           long window, bool causal, std::optional<Vector> bias,
                           std::optional<Value> key_counts) {
  const long kv_width = kv_heads_ * head_dim_;
  const SelfAttention options{scale, window, causal, bias.value_or(Vector{})};
  const long distances = options.bias.size / kv_heads_;
  const bool bias_fits = out.width == kv_width && options.bias.size % kv_heads_ == 0 &&
                         distances % 2 == 1 && distances <= kMaxBiasDistances;
  const bool fit = out.width == queries.width && out.width % kv_width == 0 &&
                   keys.width == kv_width && values.width == kv_width && has_every_row(keys) &&
                   has_every_row(values) && window >= 0 && (!bias || bias_fits) &&
                   absent_or_column(key_counts) && !(key_counts && window);
  const std::vector<Value> operands{out, queries, keys, values, key_counts.value_or(out)};
  add(operands, fit, [=, this](const KernelContext& c, const Workspace& w) {
    SelfAttention op = options;
    if (key_counts) op.key_counts = w.every_row(*key_counts);
    kernels_.self_attention(c, w[out], w[queries], w.every_row(keys), w.every_row(values), op);
  });
}

void Graph::mean_rows(Value out, Value x) {
  const bool fit = sampled(out) && has_every_row(x) && out.width == x.width && x.column == 0 &&
                   x.width == buffers_[x.buffer].width;
  add({out}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.mean_rows(c, w[out], w.every_row(x));
  });
}

void Graph::sample(Value logits) {
  add({logits}, sampled(logits),
      [=, this](const KernelContext& c, const Workspace& w) { kernels_.sample(c, w[logits]); });
}

}  // namespace kvrelay
