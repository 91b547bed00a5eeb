// One build of the kernels. CMakeLists.txt compiles this file once for each instruction set.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"
#include "sample.h"

namespace kvrelay {

extern const Kernels KVRELAY_TABLE = {
    .embed = KVRELAY_BUILD::embed,
    .rms_norm = KVRELAY_BUILD::rms_norm,
    .linear = KVRELAY_BUILD::linear,
    .silu_mul = KVRELAY_BUILD::silu_mul,
    .rope_angles = KVRELAY_BUILD::rope_angles,
    .rope = KVRELAY_BUILD::rope,
    .store_kv = KVRELAY_BUILD::store_kv,
    .attention = KVRELAY_BUILD::attention,
    .sample = KVRELAY_BUILD::sample,
};

}  // namespace kvrelay
