// One build of the kernels. CMakeLists.txt compiles this file once for each instruction set.
#include "attention/attention.h"
#include "linear/experts.h"
#include "linear/linear.h"
#include "rowwise.h"
#include "sample.h"

namespace kvrelay {

extern const Kernels KVRELAY_TABLE = {
    .takes_rotated = KVRELAY_BUILD::kHasTiles,
    .embed = KVRELAY_BUILD::embed,
    .rms_norm = KVRELAY_BUILD::rms_norm,
    .linear = KVRELAY_BUILD::linear,
    .gated_linear = KVRELAY_BUILD::gated_linear,
    .scale_add = KVRELAY_BUILD::scale_add,
    .silu_mul = KVRELAY_BUILD::gated<KVRELAY_BUILD::silu>,
    .gelu_mul = KVRELAY_BUILD::gated<KVRELAY_BUILD::gelu>,
    .route = KVRELAY_BUILD::route,
    .experts = KVRELAY_BUILD::experts,
    .rope_angles = KVRELAY_BUILD::rope_angles,
    .rope = KVRELAY_BUILD::rope,
    .store_kv = KVRELAY_BUILD::store_kv,
    .attention = KVRELAY_BUILD::attention,
    .sample = KVRELAY_BUILD::sample,
};

}  // namespace kvrelay
