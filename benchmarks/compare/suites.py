"""The rows of each suite, with their targets."""

from typing import NamedTuple

from benchmarks.lib import report
from benchmarks.lib.contenders import Work

INT8_KV = "int8 KV"
GGUF_TYPES = ("Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS")  # as weights, all engines read the same file
_NATIVE_PEERS = ("openvino", "llama.cpp", "ik_llama.cpp")
_ALL_PEERS = ("transformers", *_NATIVE_PEERS, "vllm")


class Row(NamedTuple):
    """A row is met by either of its targets."""

    work: Work
    peers: tuple[str, ...]
    target: float  # times the fastest of them
    target_share: float | None = None  # of the ceiling
    ours: str = "serve"  # or "one node", or INT8_KV
    on_small_model: bool = False


class Suite(NamedTuple):
    rows: list[Row]
    model: str = report.SMOLLM2


# Rows of one model and width are neighbours, so that few servers are up at once.
_TABLE = [
    Row(Work(1024, 0, "int4"), _NATIVE_PEERS, 1.6, 0.70),
    Row(Work(128, 1, "int4"), _NATIVE_PEERS, 1.1, 0.90),
    Row(Work(32, 16, "int4", steps=40), _NATIVE_PEERS, 2.8, 0.58),
    Row(Work(4096, 0, "int4"), _NATIVE_PEERS, 1.6, 0.70),
    Row(Work(4096, 1, "int4", steps=64), ("serve",), 1.3, ours=INT8_KV),
    Row(Work(1024, 0, "int8"), _NATIVE_PEERS, 1.6, 0.70),
    Row(Work(32, 16, "int8", steps=40), _NATIVE_PEERS, 1.7, 0.58),
    Row(Work(4096, 0, "int8"), _NATIVE_PEERS, 1.6, 0.70),
    Row(Work(4096), _NATIVE_PEERS, 1.15, 0.85),
    Row(Work(7000), _NATIVE_PEERS, 1.15, 0.85, on_small_model=True),
    Row(Work(128, 1), _NATIVE_PEERS, 1.05, 0.90, on_small_model=True),
    Row(Work(128, 1, "int4"), _NATIVE_PEERS, 1.05, 0.90, on_small_model=True),
]
_AGAINST_ANOTHER_CHECKOUT = [
    Row(Work(context, streams, weights, steps), ("other kvrelay",), 1)
    for weights in ("int4", "int8", "16-bit")
    for context, streams, steps in ((1024, 0, 0), (128, 1, 0), (32, 16, 40))
]
_ON_ONE_GGUF = [
    Row(Work(context, streams, weights, steps), ("llama.cpp", "ik_llama.cpp"), target)
    for weights in GGUF_TYPES
    for context, streams, steps, target in ((1024, 0, 0, 1.3), (32, 1, 48, 1), (16, 16, 24, 1.5))
]
_ON_A_RANDOM_GGUF = [
    Row(Work(4096, 0, "Q4_K_M"), ("llama.cpp", "ik_llama.cpp"), 1.3),
    Row(Work(32, 1, "Q4_K_M", steps=48), ("llama.cpp", "ik_llama.cpp"), 1),
]

SUITES = {
    "families": Suite(_ON_A_RANDOM_GGUF, "qwen3.5-0.8b"),  # a shape of random_gguf.py
    "gguf": Suite(_ON_ONE_GGUF, report.SMOLLM2_LARGE),
    "table": Suite(_TABLE, report.SMOLLM2_LARGE),
    "checkouts": Suite(_AGAINST_ANOTHER_CHECKOUT),
    "transformers": Suite(
        [
            Row(Work(8000), ("transformers",), 1.2, ours="one node"),
            Row(Work(128, 1), ("transformers",), 2.5, ours="one node"),
        ]
    ),
    "peers": Suite(
        [
            Row(Work(2048), _ALL_PEERS, 1.4),
            Row(Work(8000), _ALL_PEERS, 1.4),
            Row(Work(128, 1), ("llama.cpp",), 1.5),
            Row(Work(128, 1, "int4"), ("llama.cpp",), 1.5),
            Row(Work(4096, 1), ("llama.cpp",), 3),
            Row(Work(32, 16), ("openvino",), 1.5),
            Row(Work(32, 16, "int8"), ("openvino",), 1.5),
        ]
    ),
    "large": Suite([Row(Work(1024), _ALL_PEERS, 1), Row(Work(128, 1), _ALL_PEERS, 1)]),
    "experts": Suite(
        [Row(Work(1024), ("llama.cpp",), 2.5), Row(Work(128, 1), ("llama.cpp",), 1.4)]
    ),
}
