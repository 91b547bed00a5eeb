// The graph's methods for the ops that keep a state.
#include "workspace.h"

namespace kvrelay {
namespace {

// Infers the heads from the operands' widths, and refuses any that the kernels cannot take.
RecurrentHeads heads_of(Value keys, Value values, long count, long key_heads, bool tiled) {
  require(count > 0 && key_heads > 0 && keys.width % key_heads == 0 && values.width % count == 0,
          "a recurrence's heads do not divide its operands");
  const RecurrentHeads heads{count, key_heads, keys.width / key_heads, values.width / count, tiled};
  require(heads.have_kernels(), "a recurrent head's sizes must be multiples of 16, up to 256");
  return heads;
}

}  // namespace

void Graph::causal_conv(Value out, Value x, Vector weight, std::optional<Vector> bias, long state) {
  const long taps = weight.size / std::max(x.width, 1L);
  const bool fit = out.width == x.width && x.width % kPanelColumns == 0 &&
                   weight.size == taps * x.width && taps >= 2 && taps <= kMaxTaps &&
                   (!bias || bias->size == x.width) && !sampled(out);
  add({out, x}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.causal_conv(c, w[out], w[x], weight, bias ? bias->data : nullptr, state);
  });
  use_state(state, (taps - 1) * x.width);
}

void Graph::gated_delta_rule(Value out, Value queries, Value keys, Value values, Value dt,
                             Value beta, Vector a_log, Vector dt_bias, long key_heads, bool tiled,
                             long state) {
  const RecurrentHeads heads = heads_of(keys, values, dt.width, key_heads, tiled);
  const bool fit = out.width == values.width && queries.width == keys.width &&
                   beta.width == heads.count && a_log.size == heads.count &&
                   dt_bias.size == heads.count && !sampled(out);
  add({out, queries, keys, values, dt, beta}, fit,
      [=, this](const KernelContext& c, const Workspace& w) {
        kernels_.gated_delta_rule(c, w[out],
                                  {heads, w[queries], w[keys], w[values], w[dt], w[beta],
                                   a_log.data, dt_bias.data, /*skip=*/nullptr, state});
      });
  use_state(state, heads.count * heads.head_floats());
}

void Graph::selective_scan(Value out, Value queries, Value keys, Value values, Value dt,
                           Vector a_log, Vector dt_bias, Vector skip, long key_heads, long state) {
  const RecurrentHeads heads = heads_of(keys, values, dt.width, key_heads, /*tiled=*/false);
  const bool fit = out.width == values.width && queries.width == keys.width &&
                   skip.size == heads.count && a_log.size == heads.count &&
                   dt_bias.size == heads.count && !sampled(out);
  add({out, queries, keys, values, dt}, fit, [=, this](const KernelContext& c, const Workspace& w) {
    kernels_.selective_scan(c, w[out],
                            {heads, w[queries], w[keys], w[values], w[dt], /*beta=*/{}, a_log.data,
                             dt_bias.data, skip.data, state});
  });
  use_state(state, heads.count * heads.head_floats());
}

}  // namespace kvrelay
