"""Each op as launches of Triton kernels. A launch takes `out` and the op's named arguments.

Nothing here reads a value back from the card, so a whole step can be captured.
"""

from collections.abc import Callable

from engine.backends.gpu.launches import attention, matrices, rowwise
from engine.backends.gpu.lora import add_lora

LAUNCHES: dict[str, Callable[..., None]] = {
    "attention": attention.attention,
    "store_kv": attention.store_kv,
    "embed": matrices.embed,
    "experts": matrices.experts,
    "linear": matrices.linear,
    "add_lora": add_lora,
    "route": matrices.route,
    "gelu_mul": rowwise.gelu_mul,
    "rms_norm": rowwise.rms_norm,
    "rope": rowwise.rope,
    "rope_angles": rowwise.rope_angles,
    "sample": rowwise.sample,
    "sample_rows": rowwise.sample_rows,
    "scale_add": rowwise.scale_add,
    "silu_mul": rowwise.silu_mul,
}
