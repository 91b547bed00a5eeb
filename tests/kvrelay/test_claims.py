"""Claims on a host's memory and cores, between real processes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.claims import Claims

HOLDER = """
import sys
from kvrelay.internal.host.claims import Claims

claims = Claims(sys.argv[1], "things")
with claims.deciding():
    claims.hold({"count": 3})
print(flush=True)
input()
"""


def counts(folder):
    return [claim["count"] for claim in Claims(folder, "things").live().values()]


def test_a_claim_lasts_exactly_as_long_as_its_process(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert counts(tmp_path) == [3]
        holder.kill()
    assert counts(tmp_path) == []
    assert not list(tmp_path.glob("*/*.json"))


def test_those_who_decide_at_once_each_see_all_before_them(tmp_path):
    def decide(claims):
        with claims.deciding() as others:
            claims.hold({"count": len(others)})

    crowd = [Claims(tmp_path, "things") for _ in range(16)]
    with ThreadPoolExecutor(len(crowd)) as pool:
        list(pool.map(decide, crowd))
    assert sorted(counts(tmp_path)) == list(range(16))


@pytest.mark.parametrize("content", ["", "[1]", json.dumps({"format_version": 2, "count": 1})])
def test_a_held_file_in_another_format_is_left_alone_and_no_one_claims_beside_it(tmp_path, content):
    claims = Claims(tmp_path, "things")
    with claims.deciding():
        claims.hold({"count": 1})
    [path] = tmp_path.glob("*/*.json")
    path.write_text(content)
    assert counts(tmp_path) == []
    assert path.exists()
    newcomer = Claims(tmp_path, "things")
    with pytest.raises(SetupError, match=r"version (2|unknown), .* Stop that"), newcomer.deciding():
        pass
    claims.release()
    with newcomer.deciding() as others:
        assert others == []


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    claims = Claims(tmp_path / "file", "things")
    with pytest.raises(SetupError, match=r"--claims-dir: cannot use .*file"), claims.deciding():
        pass


def test_a_full_disk_costs_only_the_claim(tmp_path, caplog):
    (tmp_path / "things").mkdir()
    (tmp_path / "things/draft").symlink_to("/dev/full")
    claims = Claims(tmp_path, "things")
    with claims.deciding():
        claims.hold({"count": 1})
    assert counts(tmp_path) == []
    assert "is full, so other nodes cannot count this one" in caplog.text
