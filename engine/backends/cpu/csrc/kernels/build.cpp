// One build of the kernels. CMakeLists.txt compiles this file once for each instruction set.
#include "attention/attention.h"
#include "attention/self_attention.h"
#include "encoder_rows.h"
#include "linear/embed.h"
#include "linear/experts.h"
#include "linear/linear.h"
#include "lora.h"
#include "recurrent/recurrent.h"
#include "rowwise.h"
#include "sample.h"

namespace kvrelay {

extern const Kernels KVRELAY_TABLE = {
    .rowwise = KVRELAY_BUILD::kRowwiseKernels,
    .embed = KVRELAY_BUILD::embed,
    .linear = KVRELAY_BUILD::linear,
    .gated_linear = KVRELAY_BUILD::gated_linear,
    .gelu_linear = KVRELAY_BUILD::gelu_linear,
    .add_lora = KVRELAY_BUILD::add_lora,
    .route = KVRELAY_BUILD::route,
    .sigmoid_route = KVRELAY_BUILD::sigmoid_route,
    .experts = KVRELAY_BUILD::experts,
    .rope_angles = KVRELAY_BUILD::rope_angles,
    .rope = KVRELAY_BUILD::rope,
    .store_kv = KVRELAY_BUILD::store_kv,
    .attention = KVRELAY_BUILD::attention,
    .sigmoid_mul = KVRELAY_BUILD::sigmoid_mul,
    .gather_columns = KVRELAY_BUILD::gather_columns,
    .causal_conv = KVRELAY_BUILD::causal_conv,
    .gated_delta_rule = KVRELAY_BUILD::recurrence<Rule::kDelta>,
    .selective_scan = KVRELAY_BUILD::recurrence<Rule::kMamba>,
    .sample = KVRELAY_BUILD::sample,
    .add_rows = KVRELAY_BUILD::add_rows,
    .add_features = KVRELAY_BUILD::add_features,
    .self_attention = KVRELAY_BUILD::self_attention,
    .mean_rows = KVRELAY_BUILD::mean_rows,
};

}  // namespace kvrelay
