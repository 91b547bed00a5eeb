"""What importing the package loads. Each check needs an interpreter of its own."""

import pkgutil
import subprocess
import sys

import pytest

import kvrelay
import kvrelay.internal

# These make or serve gRPC calls.
NEED_GRPC = ("net.rpc", "net.membership", "node.")


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_modules_that_use_grpc_load_it():
    prefix = "kvrelay.internal."
    names = [module.name for module in pkgutil.walk_packages(kvrelay.internal.__path__, prefix)]
    plain = [name for name in names if not name.removeprefix(prefix).startswith(NEED_GRPC)]
    assert f"{prefix}settings" in plain
    run(
        "import importlib, sys\n"
        f"for name in {plain}:\n"
        "    importlib.import_module(name)\n"
        "    assert 'grpc' not in sys.modules, name\n"
    )


def test_every_public_name_is_there_at_its_first_use():
    run(
        "import sys, kvrelay\n"
        "assert set(kvrelay.__all__) <= set(dir(kvrelay)) and 'grpc' not in sys.modules\n"
        "assert kvrelay.v1.inference_pb2.Completion and kvrelay.client.requests.Options\n"
        "from kvrelay import *\n"
        "assert Client is kvrelay.client.synchronous.Client\n"
        "assert not {'torch', 'engine', 'router', 'launcher', 'fastapi'} & set(sys.modules)\n"
    )


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Clint'"):
        _ = kvrelay.Clint
