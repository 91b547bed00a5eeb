import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import xxhash

from engine.backends.cpu.packing import pack
from engine.graph.program import Matrix
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from engine.weights import disk_cache
from engine.weights.disk_cache import DiskCache, changed_files
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.rotated import Rotated
from engine.weights.formats.stored import Floats
from engine.weights.held import MatrixReader
from engine.weights.sources.source import RandomWeights
from engine.weights.sources.tensor_files import FileTensor

CONTENT = bytes(range(250)) * 4
MIB = 1 << 20


class Builder:
    calls = 0

    def __call__(self):
        self.calls += 1
        time.sleep(0.02)  # long enough for others to ask meanwhile, and for the file's time to move
        return [memoryview(CONTENT[:300]), memoryview(CONTENT[300:])]


def get(folder, build, name="a", max_bytes=10_000):
    return DiskCache(folder, max_bytes).get(name, len(CONTENT), build)


def test_nodes_that_start_together_build_once(tmp_path):
    build = Builder()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: get(tmp_path, build), range(4))) == [CONTENT] * 4
    assert build.calls == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-1],
        lambda b: b"x" + b[1:],
        lambda b: b[:1008] + b"\x63" + b[1009:],
    ],
    ids=["empty", "cut off", "changed", "another version"],
)
def test_a_bad_file_is_built_again(tmp_path, damage):
    build = Builder()
    get(tmp_path, build)
    (path,) = tmp_path.iterdir()
    path.chmod(0o644)
    path.write_bytes(damage(path.read_bytes()))
    assert get(tmp_path, build) == CONTENT
    assert build.calls == 2


def test_a_write_to_a_mapped_file_is_noticed_and_its_use_or_removal_is_not(tmp_path):
    build = Builder()
    held = [get(tmp_path, build, "removed")]
    next(tmp_path.iterdir()).unlink()
    held.append(get(tmp_path, build))
    (path,) = tmp_path.iterdir()
    assert not path.stat().st_mode & 0o222
    time.sleep(0.02)
    assert get(tmp_path, build) == CONTENT  # as by a second node
    assert not [each for each in changed_files() if each.parent == tmp_path]

    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(b"x")
    assert path in changed_files()
    held.clear()
    assert path not in changed_files()


def test_the_cap_drops_the_least_recently_used_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine" * 1000)
    (tmp_path / "left.kvrelay-unfinished").write_text("by a killed node")
    build = Builder()
    for name in "abac":
        assert get(tmp_path, build, name, max_bytes=2100) == CONTENT
        time.sleep(0.02)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".kvrelay", ".kvrelay", ".txt"]
    get(tmp_path, build, "a", max_bytes=2100)
    assert build.calls == 3
    assert get(tmp_path, build, "too large", max_bytes=500) is None


@pytest.fixture
def add_to_small_disk(tmp_path, monkeypatch):
    """Adds entries of so many MiB. The disk has 100, of which other files take 70."""

    def disk_usage(_):
        used = 70 * MIB + sum(path.stat().st_size for path in tmp_path.iterdir())
        return SimpleNamespace(total=100 * MIB, free=100 * MIB - used)

    def add(mebibytes):
        time.sleep(0.02)
        size = int(mebibytes * MIB)
        return DiskCache(tmp_path, 1 << 40).get(str(size), size, lambda: [memoryview(bytes(size))])

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    return add


def mebibytes_in(folder):
    return sorted(path.stat().st_size // MIB for path in folder.iterdir())


def test_a_short_disk_loses_the_oldest_files_that_no_node_has_open(
    add_to_small_disk, tmp_path, caplog
):
    caplog.set_level("INFO")
    add_to_small_disk(0.01)
    held = add_to_small_disk(6)
    for size in (4, 5, 4):
        add_to_small_disk(size)
    assert (mebibytes_in(tmp_path), caplog.text) == ([0, 4, 5, 6], "")
    assert add_to_small_disk(7)
    assert mebibytes_in(tmp_path) == [0, 4, 6, 7]
    assert "Deleted the least recently used 5.0 MiB" in caplog.text
    del held
    add_to_small_disk(8)
    assert mebibytes_in(tmp_path) == [0, 4, 7, 8]


def test_the_cache_may_take_the_spare_room_but_never_the_last_of_it(
    add_to_small_disk, tmp_path, caplog
):
    assert add_to_small_disk(25)
    assert add_to_small_disk(0.01)
    assert add_to_small_disk(29.5) is None
    assert "29.5 MiB would fill the disk" in caplog.text
    assert mebibytes_in(tmp_path) == [0, 25]


def test_the_tests_own_default_is_not_the_users_folder(tmp_path_factory):
    assert disk_cache.default_folder().is_relative_to(tmp_path_factory.getbasetemp())


def test_a_disk_that_fills_up_leaves_nothing_behind(tmp_path, caplog):
    def build():
        yield memoryview(CONTENT[:300])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert get(tmp_path, build) is None
    assert not list(tmp_path.iterdir())
    assert "No space left" in caplog.text


def test_a_change_to_packing_comes_with_a_new_format_version():
    weight = (torch.arange(70 * 45) * 37 % 101 - 50).view(70, 45) / 64
    formats = [format for format in WeightFormat if not format.is_rotated and not format.is_blocks]
    source = SimpleNamespace(open=lambda *_: Floats(weight.__getitem__))
    readers = [MatrixReader(source, Matrix((("w", 70),), 45), format) for format in formats]
    packed = b"".join(piece for reader in readers for piece in pack(reader))
    assert (disk_cache.FORMAT_VERSION, xxhash.xxh3_64_hexdigest(packed)) == (4, "ddce8b76a11784b5")


@pytest.mark.parametrize(("bits", "digest"), [(8, "dfc024b9eb6d09f8"), (4, "ef89ff0348654102")])
def test_so_does_a_change_to_the_layout_of_rotated_weights(bits, digest):
    """From given codes, since a rotation's last bit may differ from one CPU to the next."""
    codes = (torch.arange(64 * 320) * 37 % 251 % 2**bits).byte().view(64, 320)
    levels = (torch.arange(64 * 20) % 251).byte().view(64, 10, 2)
    scales = torch.arange(128.0).view(64, 2)
    reader = MatrixReader(
        RandomWeights(), Matrix((("w", 64),), 320), WeightFormat(f"rotated_int{bits}")
    )
    reader.read_rotated = lambda rows: Rotated(
        codes[rows], levels[rows] if bits == 4 else None, scales[rows], torch.arange(320.0)
    )
    packed = b"".join(pack(reader))
    assert (disk_cache.FORMAT_VERSION, xxhash.xxh3_64_hexdigest(packed)) == (4, digest)


def load(model, cache):
    return load_model(EngineSettings(model=str(model), cache_dir=str(cache), pin_threads=False))


def test_an_unusable_folder_costs_only_the_cache(tiny_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    uncached = load(tiny_model, tmp_path / "file/cache")
    assert "Not caching" in caplog.text
    assert uncached.fingerprint == load(tiny_model, tmp_path / "cache").fingerprint


def test_a_restart_reads_no_matrix_unless_the_format_is_new(tiny_model, tmp_path, monkeypatch):
    load(tiny_model, tmp_path)
    read, tensor = [], FileTensor._bytes
    monkeypatch.setattr(FileTensor, "_bytes", lambda t, *a: read.append(t.name) or tensor(t, *a))
    load(tiny_model, tmp_path)
    assert read
    assert all("norm" in name for name in read)
    monkeypatch.setattr(disk_cache, "FORMAT_VERSION", disk_cache.FORMAT_VERSION + 1)
    load(tiny_model, tmp_path)
    assert "lm_head.weight" in read
