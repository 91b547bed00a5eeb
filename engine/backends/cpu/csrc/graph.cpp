#include "graph.h"

#include "workspace.h"

namespace kvrelay {

Graph::Graph(const Kernels& kernels, std::vector<Buffer> buffers, long layers, long kv_heads,
             long head_dim)
    : kernels_(kernels),
      buffers_(std::move(buffers)),
      layers_(layers),
      kv_heads_(kv_heads),
      head_dim_(head_dim) {
  require(kv_heads > 0 && head_dim > 0 && head_dim % 16 == 0 && head_dim <= kMaxHeadDim,
          "the head size must be a multiple of 16, up to 256");
}

void Graph::add(std::initializer_list<Value> values, bool shapes_fit, Op op) {
  require(shapes_fit, "an op's shapes do not fit");
  const Value first = *values.begin();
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

void Graph::require_kernel_for(const Weight& weight) const {
  require(weight.format != Format::kRotatedInt8 || kernels_.takes_rotated,
          "these kernels take no rotated weights");
}

void Graph::embed(Value out, Weight table) {
  require(table.format != Format::kRotatedInt8, "embeddings cannot be rotated");
  vocabulary_ = vocabulary_ ? std::min(vocabulary_, table.outputs) : table.outputs;
  add({out}, out.width == table.inputs && !sampled(out),
      [=, this](const KernelContext& c, const Workspace& w) { kernels_.embed(c, w[out], table); });
}

void Graph::rms_norm(Value out, Value x, Vector weight, float eps) {
  add({out, x}, out.width == x.width && weight.size > 0 && x.width % weight.size == 0,
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.rms_norm(c, w[out], w[x], weight, eps);
      });
}

void Graph::linear(Value out, Value x, Weight weight, std::optional<Vector> bias,
                   std::optional<Value> residual) {
  require_kernel_for(weight);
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
  require_kernel_for(weight);
  widest_input_ = std::max(widest_input_, x.width);
  const bool fit = x.width == weight.inputs && both.width == weight.outputs &&
                   both.width == 2 * out.width && (!bias || bias->size == both.width);
  add({both}, fit, [](const KernelContext&, const Workspace&) {});
  add({out, both, x}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    w.require_scratch_for(w[x]);
    kernels_.gated_linear(c, w[out], w[both], w[x], weight, bias ? bias->data : nullptr,
                          gelu ? Gate::kGelu : Gate::kSilu);
  });
}

void Graph::scale_add(Value out, Value x, float factor, std::optional<Value> residual) {
  const bool fit = out.width == x.width && residual.value_or(out).width == out.width;
  add({out, x, residual.value_or(out)}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.scale_add(c, w[out], w[x], factor, residual ? w[*residual] : Rows{});
  });
}

void Graph::silu_mul(Value out, Value gate, Value up) {
  add({out, gate, up}, out.width == gate.width && out.width == up.width,
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.silu_mul(c, w[out], w[gate], w[up]);
      });
}

void Graph::gelu_mul(Value out, Value gate, Value up) {
  add({out, gate, up}, out.width == gate.width && out.width == up.width,
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.gelu_mul(c, w[out], w[gate], w[up]);
      });
}

void Graph::route(Value out, Value logits, long count, bool normalize) {
  add({out, logits}, out.width == 2 * count && count <= logits.width,
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.route(c, w[out], w[logits], normalize);
      });
}

void Graph::experts(Value out, Value x, Value routes, std::vector<Weight> gate_up,
                    std::vector<Weight> down) {
  auto alike = [](Experts all) {
    return std::ranges::all_of(all, [&](const Weight& w) {
      return w.format == all[0].format && w.outputs == all[0].outputs && w.inputs == all[0].inputs;
    });
  };
  require(!down.empty() && gate_up.size() == down.size() && alike(gate_up) && alike(down),
          "a layer's experts differ in number, shape or format");
  require_kernel_for(gate_up[0]);
  require_kernel_for(down[0]);
  const bool fit = x.width == gate_up[0].inputs && gate_up[0].outputs == 2 * down[0].inputs &&
                   down[0].outputs == out.width && routes.width % 2 == 0;
  add({out, x, routes}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    w.require_scratch_for(w[x]);
    kernels_.experts(c, w[out], w[x], w[routes], gate_up, down);
  });
  mixtures_.emplace_back(gate_up, down, routes.width / 2);
}

void Graph::rope_angles(Value out, Vector frequencies, float magnitude) {
  add({out}, out.width == 2 * frequencies.size && !sampled(out),
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.rope_angles(c, w[out], frequencies.data, magnitude);
      });
}

void Graph::rope(Value out, Value x, Value angles, bool interleaved) {
  const bool fit = out.width == x.width && x.width % head_dim_ == 0 && angles.width <= head_dim_ &&
                   angles.width % 2 == 0;
  add({out, x, angles}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.rope(c, w[out], w[x], w[angles], interleaved);
  });
}

void Graph::store_kv(Value keys, Value values, long layer) {
  const bool fit = keys.width == kv_heads_ * head_dim_ && values.width == keys.width &&
                   !sampled(keys) && layer >= 0 && layer < layers_;
  add({keys, values}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.store_kv(c, w[keys], w[values], layer);
  });
}

void Graph::attention(Value out, Value queries, long layer, float scale, long window) {
  query_heads_ = std::max(query_heads_, queries.width / head_dim_);
  const bool fit = out.width == queries.width && out.width % (kv_heads_ * head_dim_) == 0 &&
                   !sampled(out) && layer >= 0 && layer < layers_ && window >= 0;
  add({out, queries}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.attention(c, w[out], w[queries], layer, scale, window);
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

void Graph::sample(Value logits) {
  add({logits}, sampled(logits),
      [=, this](const KernelContext& c, const Workspace& w) { kernels_.sample(c, w[logits]); });
}

}  // namespace kvrelay
