// out = x * weight^T + bias + residual, for one row to thousands.
#pragma once

#include "../../kernels.h"
#include "../rowwise.h"
#include "methods.h"

namespace kvrelay::KVRELAY_BUILD {

// Cuts `rows` into even blocks.
constexpr long block_height(long rows, long most = kBlockRows) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), kTileHeight);
}

// Computes linear_of(0) to linear_of(count - 1) as one job. They have the same outputs, and about
// `rows` rows each.
template <class Method, class LinearOf>
void run_blocks(const KernelContext& context, long count, long rows, const LinearOf& linear_of) {
  const long strips = linear_of(0).strips();
  // Threads claim grains of so many strips. A claim of many rows is kept short, because a borrowed
  // core is given back between claims.
  long grain = 1, most = std::max(kBlockStrips, kBlockStrips * kBlockRows / rows);
  if (Method::kOnTiles && rows > kPassRows) {
    constexpr long kTasksPerThread = 2;
    const long share = ceil_div(count * strips, kTasksPerThread * context.pool.width());
    grain = ceil_div(strips, ceil_div(strips, std::min(share, kMostTaskStrips)));
    most = 1;
  }
  const long grains = ceil_div(strips, grain);
  context.pool.run(count * grains, most, [&](Range claim) {
    for (long at = claim.begin; at < claim.end;) {
      const long first = at % grains * grain;
      const long taken = std::min({grains - at % grains, claim.end - at, kMostTaskStrips});
      Method::compute(linear_of(at / grains), {first, std::min(first + taken * grain, strips)});
      at += taken;
    }
  });
}

// `op` has all the rows, as floats.
template <class Method>
void run_linear(const KernelContext& context, const Linear& op) {
  const Rows x = op.x;
  Rows prepared = x;
  if constexpr (!Method::kTakesFloats) {
    prepared = {static_cast<float*>(context.scratch), x.count, x.width, Method::stride(x.width)};
    for_rows(context, x.count, [&](long r) { Method::prepare(op.weight, x[r], prepared[r]); });
  }
  const long height = block_height(x.count, Method::kOnTiles ? kMostTaskRows : kBlockRows);
  run_blocks<Method>(context, ceil_div(x.count, height), x.count, [&](long index) {
    const Range rows{index * height, std::min(x.count, (index + 1) * height)};
    return Linear{op.out.part(rows),
                  prepared.part(rows),
                  op.weight,
                  op.bias,
                  op.residual.part(rows),
                  op.gate,
                  op.gelu};
  });
}

inline void linear(const KernelContext& context, Rows out, Rows x, const Weight& weight,
                   const float* bias, Rows residual) {
  with_method(weight, x.count, [&]<class Method>(Method) {
    run_linear<Method>(context, {out, x, weight, bias, residual});
  });
}

inline void gelu_linear(const KernelContext& context, Rows out, Rows x, const Weight& weight,
                        const float* bias, Gelu form) {
  with_method(weight, x.count, [&]<class Method>(Method) {
    run_linear<Method>(context, {out, x, weight, bias, {}, Gate::kNone, form});
  });
}

// Where the halves are whole panels, neither is written out and read back.
inline void gated_linear(const KernelContext& context, Rows out, Rows both, Rows x,
                         const Weight& weight, const float* bias, Gate gate) {
  with_method(weight, x.count, [&]<class Method>(Method) {
    // The plan may give `out` the buffer of x, if they are as wide. Then x must be read from a
    // copy.
    const bool overwrites_input = Method::kTakesFloats && out.stride == x.stride;
    if (out.width % kPanelColumns == 0 && !overwrites_input) {
      return run_linear<Method>(context, {out, x, weight, bias, {}, gate});
    }
    run_linear<Method>(context, {both, x, weight, bias, {}});
    const Rows up{both.data + out.width, both.count, out.width, both.stride};
    (gate == Gate::kSilu ? gated<silu> : gated<gelu>)(context, out, both, up);
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
