"""Device's calls into torch.cuda and torch.xpu, against the installed torch's own signatures."""

import ast
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from engine.backends.gpu import device as device_module
from engine.backends.gpu.device import Device
from kvrelay.internal.errors import SetupError
from tests.support.gpu_stand_in import cuda_api

SOURCE = Path(device_module.__file__)
CALLED = set(re.findall(r"_api\.(\w+)", SOURCE.read_text()))
both_kinds = pytest.mark.parametrize("kind", ["cuda", "xpu"])


def declared(kind):
    """The fields of a card's properties, from torch's stubs: a CPU's build lacks the class."""
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    body = re.search(rf"^class _{kind.title()}DeviceProperties:\n((?: .*\n|\n)+)", stubs, re.M)[0]
    return [each.target.id for each in ast.parse(body).body[0].body if hasattr(each, "target")]


def checked(real):
    """Takes only the calls that `real` would, and so do its methods."""
    if not inspect.isclass(real):
        return mock.create_autospec(real)
    instance = mock.create_autospec(real, instance=True)
    constructor = real.__new__ if "__new__" in vars(real) else real.__init__

    def construct(*args, **options):
        inspect.signature(constructor).bind(real, *args, **options)
        return instance

    return mock.Mock(side_effect=construct, instance=instance)


def checked_api(kind, monkeypatch):
    real = getattr(torch, kind)
    names = CALLED - {"XPUGraph" if kind == "cuda" else "CUDAGraph"}
    if not hasattr(real, "graph"):
        pytest.skip("this torch has no XPU graphs")
    api = mock.Mock(spec=list(names))
    for name in names:
        setattr(api, name, checked(getattr(real, name)))
    api.get_device_properties.return_value = mock.Mock(spec=declared(kind))
    if kind == "cuda":
        api.get_device_properties.return_value.major = 8
    api.mem_get_info.return_value, api.memory_reserved.return_value = (1, 2), 0
    api.current_stream.return_value = api.Stream.instance
    api.Stream.instance.record_event.return_value = checked(real.Event).instance
    monkeypatch.setattr(torch, kind, api)
    return api, names


@both_kinds
def test_every_call_fits(kind, monkeypatch):
    api, names = checked_api(kind, monkeypatch)
    card, work = Device(kind), mock.Mock()
    assert card.memory() == (1, 2)
    card.synchronize()
    card.is_busy_aside()
    event = card.aside(work)
    event.query()
    event.synchronize()
    card.capture(work, card.graph_pool())()
    assert work.call_count == 2
    assert {name for name in names if getattr(api, name).called} == names


@pytest.mark.parametrize(("major", "has"), [(7, False), (8, True), (12, True)])
def test_bfloat16_needs_compute_capability_8(monkeypatch, major, has):
    api, _ = checked_api("cuda", monkeypatch)
    api.get_device_properties.return_value.major = major
    assert Device("cuda").has_bfloat16 is has


def test_each_pool_of_graphs_is_captured_on_a_stream_of_its_own(monkeypatch):
    api, _ = checked_api("cuda", monkeypatch)
    card, api.Stream.side_effect = Device("cuda"), ["first", "second"]
    first, second = card.graph_pool(), card.graph_pool()
    for pool in (first, second, first):
        card.capture(lambda: None, pool)
    streams = [call.kwargs["stream"] for call in api.graph.call_args_list]
    assert streams == ["first", "second", "first"]


@pytest.mark.parametrize(
    ("answer", "free"), [((5, 12), 5), ((12, 12), 8), (RuntimeError("cannot query"), 8)]
)
def test_an_arcs_free_memory_is_known_whatever_its_driver_says(monkeypatch, answer, free):
    api, _ = checked_api("xpu", monkeypatch)
    api.get_device_properties.return_value.total_memory = 12
    api.memory_reserved.return_value, api.mem_get_info.side_effect = 4, [answer]
    assert Device("xpu").memory() == (free, 12)


@pytest.mark.parametrize(("limit", "found"), [(12 << 30, None), ((4 << 30) - 8192, 3968 << 20)])
def test_an_arcs_largest_tensor_is_found_by_trying(monkeypatch, limit, found):
    def empty(size, dtype, device):
        if size > limit:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", empty)
    assert without_a_card("xpu").largest_tensor() == found


def test_nothing_else_on_this_path_names_cuda_or_xpu():
    files = SOURCE.parent.rglob("*.py")
    naming = [path.name for path in files if re.search(r"\b(cuda|xpu)\b", path.read_text())]
    assert sorted(naming) == ["device.py"]


def without_a_card(kind):
    card = Device("cpu", cuda_api)
    card.kind = kind
    return card


def test_graphs_on_a_torch_that_lacks_them_say_what_to_do():
    with pytest.raises(SetupError, match="--enforce-eager"):
        without_a_card("xpu").graph_pool()


@pytest.mark.parametrize(
    ("kind", "asked", "given"),
    [
        ("cuda", {}, {}),
        ("cuda", {"num_warps": 8}, {"num_warps": 8}),
        ("xpu", {"num_stages": 1}, {"num_stages": 1, "num_warps": 8}),
        ("xpu", {"num_warps": 1}, {"num_warps": 2}),
        ("xpu", {"num_warps": 16}, {"num_warps": 16}),
    ],
)
def test_an_arc_gets_twice_the_warps_up_to_16(kind, asked, given):
    launcher = mock.Mock()
    without_a_card(kind).launch({(3,): launcher}, (3,), "operand", **asked)
    launcher.assert_called_once_with("operand", **given)


def meta(*size, dtype=torch.bfloat16):
    """Operators check such a tensor's shape and type, and compute nothing."""
    return torch.empty(size, dtype=dtype, device="meta")


@both_kinds
def test_the_matmul_fits(kind):
    with mock.patch("torch.mm") as mm:
        mm.return_value = meta(3, 48)
        without_a_card(kind).matmul(meta(3, 48, dtype=torch.float32), meta(3, 128), meta(48, 128))
    try:
        assert torch.mm(*mm.call_args.args, **mm.call_args.kwargs).shape == (3, 48)
    except NotImplementedError as error:  # the call has matched an overload, which only CUDA has
        assert "aten::mm.dtype_out" in str(error) and kind == "cuda"


def test_the_int4_operator_fits():
    aten, card = torch.ops.aten, without_a_card("xpu")
    schema = aten._weight_int4pack_mm_with_scales_and_zeros.default._schema
    assert [a.name for a in schema.arguments] == ["self", "mat2", "qGroupSize", "qScale", "qZeros"]
    assert card.pack_int4(meta(48, 64, dtype=torch.uint8)).dtype == torch.int32
    operands = (meta(48, 16, dtype=torch.int32), 32, meta(4, 48), meta(4, 48, dtype=torch.int8))
    card.int4_matmul(meta(3, 48, dtype=torch.float32), meta(3, 128), *operands)
    with pytest.raises(RuntimeError, match="int32"):
        card.int4_matmul(meta(3, 48), meta(3, 128), meta(48, 64, dtype=torch.uint8), *operands[1:])


def test_the_stand_in_has_all_that_cuda_is_asked_for():
    assert CALLED - set(dir(cuda_api)) == {"XPUGraph"}
