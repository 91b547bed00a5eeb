"""Finding GGUF files, their headers and tokenizers, and what is said when they are not right."""

import json
import os
import random
import struct
from pathlib import Path

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.gguf.header import read_headers
from kvrelay.internal.checkpoint.gguf.vocabulary import Vocabulary
from kvrelay.internal.checkpoint.tokenizer_spec import tokenizer_spec
from kvrelay.internal.checkpoint.weight_files import sample_digest
from kvrelay.internal.errors import SetupError
from tests.kvrelay.test_checkpoint import POINTER, hub, start  # noqa: F401
from tests.support.models.gguf_files import bare_llama, converted, write_gguf

TEXT = "<|im_start|>user\nIt's 2026:  naïve\tcafé, 你好 🙂\n\n  x = 12345<|im_end|> "
# A folder of llama.cpp's ggml-vocab-*.gguf, with the texts and the tokens beside each.
VOCABULARIES = os.environ.get("LLAMA_CPP_VOCABULARIES")


def content_of(tmp_path, *content):
    return write_gguf(tmp_path / "scratch.gguf", *content).read_bytes()


def digests(checkpoint):
    return checkpoint.config_digest(), checkpoint.tokenizer_digest()


def tokenizer_of(checkpoint):
    return Tokenizer.from_str(json.dumps(tokenizer_spec(checkpoint)))


def test_a_file_is_the_same_model_without_its_suffix_or_in_parts(tmp_path):
    whole = write_gguf(tmp_path / "m.gguf", *bare_llama())
    blob = tmp_path / "sha256-0123"
    blob.symlink_to(whole)
    first = write_gguf(tmp_path / "split.gguf", *bare_llama(), max_tensors=4)
    last = first.with_name("split-00003-of-00003.gguf")
    (tmp_path / "config.json").write_text("{}")  # of no account
    found = [Checkpoint.find(str(path), weights=True) for path in (whole, blob, first, last)]
    [(_, _, sample)] = {(*digests(each), sample_digest(each)) for each in found}
    assert sample

    last.rename(tmp_path / "elsewhere")
    with pytest.raises(SetupError, match=r"00003-of-00003\.gguf is missing"):
        start(str(first))
    with pytest.raises(SetupError, match="one of 3 files of a split model"):
        start(str(first.rename(tmp_path / "renamed.gguf")))


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        ({"general.architecture": "clip"}, "projector for pictures.*main file"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'.*These are: llama"),
        ({"prism.hadamard.version": 1}, "turned by a Hadamard matrix"),
        ({"llama.block_count": 300}, "block_count of 300 does not fit its tensors"),
        ({"llama.expert_count": 300}, "expert_count of 300 does not fit its tensors"),
        ({"llama.block_count": 2**31 - 1}, "block_count of 2147483647 does not fit its tensors"),
        ({"llama.attention.key_length": 2**30}, "key_length of 1073741824 does not fit"),
        ({"llama.attention.head_count_kv": [1, 2]}, "different attention.head_count_kv in each"),
        ({"llama.embedding_length": "32"}, "needs llama.embedding_length, as a whole number"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer 'new'"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer of the kind 'rwkv'"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "tokens has the wrong type"),
    ],
)
def test_what_a_header_shows_to_be_wrong_is_named(tmp_path, metadata, complaint):
    with pytest.raises(SetupError, match=complaint):
        start(str(write_gguf(tmp_path / "m.gguf", *bare_llama(**metadata))))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda whole: whole[:-40], r"cut off, at [\d,]+ of [\d,]+ bytes. Download"),
        (lambda whole: whole[:100], "cut off or damaged: it has no whole header"),
        (lambda whole: whole[:8] + struct.pack("<Q", 2**62) + whole[16:], "no whole header"),
        (lambda whole: whole[:24] + struct.pack("<Q", 2**62) + whole[32:], "no whole header"),
        (lambda whole: b"GGUF" + struct.pack(">I", 3) + whole[8:], "is big-endian"),
        (lambda whole: b"GGUF" + struct.pack("<I", 1) + whole[8:], "is of version 1"),
        (lambda whole: b"", "is not a GGUF file"),
        (lambda whole: POINTER, "Git LFS pointer"),
    ],
)
def test_a_damaged_file_gets_its_cause(tmp_path, damage, complaint):
    (tmp_path / "m.gguf").write_bytes(damage(content_of(tmp_path, *bare_llama())))
    with pytest.raises(SetupError, match=complaint):
        start(str(tmp_path / "m.gguf"))


def test_no_change_to_a_header_raises_anything_but_a_setup_error(tmp_path):
    whole = content_of(tmp_path, *bare_llama())
    chooser = random.Random(0)
    refused = 0
    for _ in range(400):
        content = bytearray(whole)
        content[chooser.randrange(1000)] = chooser.choice([0, 1, 6, 8, 9, 127, 255])
        (tmp_path / "m.gguf").write_bytes(content)
        try:
            start(str(tmp_path / "m.gguf"))
        except SetupError:
            refused += 1
    assert 100 < refused < 400


@pytest.fixture
def repo(hub, tmp_path):  # noqa: F811
    """A repository as people publish them. Its Q4_K_M is split, and in a folder."""
    large = bare_llama(512)
    write_gguf(tmp_path / "m-Q4_K_M.gguf", *large, max_tensors=6)
    files = {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("m-Q4_K_M-*")}
    small = content_of(tmp_path, *bare_llama())
    names = ("m-Q8_0", "m-BF16", "m-F16", "mmproj-m-F16", "m-Q2_K", "m-Q2_K_L", "a-Q5_0", "b-Q5_0")
    names += ("m-Q4_0", "draft-m-Q4_0")
    hub.repos["org/m-GGUF"] = files | {f"{name}.gguf": small for name in names}
    return hub


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("org/m-GGUF:q8_0", ["m-Q8_0.gguf"]),
        ("hf.co/org/m-GGUF:F16", ["m-F16.gguf"]),
        ("org/m-GGUF:Q2_K", ["m-Q2_K.gguf"]),
        ("org/m-GGUF/m-Q4_0.gguf", ["m-Q4_0.gguf"]),
        ("org/m-GGUF/b-Q5_0.gguf", ["b-Q5_0.gguf"]),
        ("org/m-GGUF:Q4_K_M", [f"m-Q4_K_M-0000{i}-of-00002.gguf" for i in (1, 2)]),
    ],
)
def test_only_the_named_quantisation_is_downloaded(repo, model, names):
    assert [path.name for path in start(model)] == names
    assert sorted(path.name for path in Path(constants.HF_HUB_CACHE).rglob("*.gguf")) == names


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("org/m-GGUF:Q6_K", "no file for Q6_K.*m-Q8_0.gguf"),
        ("org/m-GGUF:Q5_0", r"several files for Q5_0.*: a-Q5_0.gguf, b-Q5_0.gguf\.$"),
        ("org/m-GGUF", "holds GGUF files.*OWNER/REPO:Q4_K_M"),
        ("org/other:Q8_0", "neither a folder nor a Hugging Face id"),
        ("missing.gguf", "The file missing.gguf does not exist"),
    ],
)
def test_a_name_that_picks_no_file_gets_the_choices(repo, model, complaint):
    with pytest.raises(SetupError, match=complaint):
        start(model)


def test_a_router_fetches_only_headers_and_both_roles_start_again_without_the_hub(repo):
    model = "org/m-GGUF:Q4_K_M"
    on_router = Checkpoint.find(model, weights=False)
    size = sum(len(each) for name, each in repo.repos["org/m-GGUF"].items() if "Q4_K_M" in name)
    assert repo.sent_bytes < size / 3
    assert not sample_digest(on_router)

    repo.fault = 503
    assert digests(Checkpoint.find(model, weights=False)) == digests(on_router)
    with pytest.raises(SetupError, match="Cannot download"):
        start(model)
    repo.fault = None
    paths = start(model)
    repo.fault = 503
    assert start(model) == paths
    assert digests(Checkpoint(paths[0])) == digests(on_router)


def test_an_unknown_architecture_is_refused_before_its_download(hub, tmp_path):  # noqa: F811
    content = content_of(tmp_path, *bare_llama(**{"general.architecture": "rwkv7"}))
    hub.repos["org/m"] = {"m-Q8_0.gguf": content}
    with pytest.raises(SetupError, match=r"org/m/m-Q8_0\.gguf has the architecture 'rwkv7'"):
        start("org/m:Q8_0")
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.gguf"))


def test_the_tokenizer_and_the_template_equal_the_originals(quick_model, tmp_path):
    metadata, tensors = converted(quick_model)
    metadata["general.sampling.temp"] = 0.7
    ours = Checkpoint(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    original = Checkpoint(quick_model)
    tokens = tokenizer_of(ours).encode(TEXT).ids
    assert tokens == tokenizer_of(original).encode(TEXT).ids
    assert tokenizer_of(ours).decode(tokens, skip_special_tokens=False) == TEXT

    config, expected = (each.read_json("tokenizer_config.json") for each in (ours, original))
    assert config["eos_token"] == expected["eos_token"]
    assert config["chat_template"][0]["template"] == expected["chat_template"]
    assert ours.read_json("generation_config.json") == {"temperature": 0.7, "eos_token_id": [0, 2]}


def test_gemma_4s_markers_are_special_and_its_suppressed_tokens_are_read(tmp_path):
    values = {"model": "gemma4", "tokens": ["a", '<|"|>', "<b>"], "token_type": [1, 4, 4]}
    values["suppress_tokens"] = [2]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    checkpoint = Checkpoint(write_gguf(tmp_path / "m.gguf", *bare_llama(**metadata)))
    assert tokenizer_of(checkpoint).decode([0, 1, 2]) == "a<b>"
    assert checkpoint.read_json("generation_config.json")["suppress_tokens"] == [2]


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"<unk>": 0, "<s>": 0, "</s>": 0, "<0xC3>": 0, "<0xA9>": 0, "ab": -3, "bc": -1}
    pieces |= {"▁a": -2, "▁": -4, "a": -5, "b": -6, "c": -7, "[PAD12]": 0}
    values = {"model": "llama", "tokens": list(pieces), "scores": list(map(float, pieces.values()))}
    values["token_type"] = [2, 3, 3, 6, 6, *[1] * 7, 5]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    tokenizer = tokenizer_of(Checkpoint(write_gguf(tmp_path / "m.gguf", *bare_llama(**metadata))))
    encoded = tokenizer.encode("abc é</s>cab")
    assert " ".join(encoded.tokens) == "<s> ▁a bc ▁ <0xC3> <0xA9> </s> ▁ c ab"
    assert tokenizer.decode(encoded.ids[1:6]) == "abc é"
    assert tokenizer.get_vocab_size() == 12


@pytest.mark.slow
@pytest.mark.skipif(not VOCABULARIES, reason="set LLAMA_CPP_VOCABULARIES to llama.cpp's models/")
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "gemma-4", "refact", "starcoder"),
        *("gpt-2", "command-r", "deepseek-coder", "deepseek-llm", "mpt", "bert-bge"),
    ],
)
def test_llama_cpps_vocabularies_give_their_expected_tokens(name):
    path = f"{VOCABULARIES}/ggml-vocab-{name}.gguf"
    header = read_headers([path], lambda name: Path(name).open("rb"))  # noqa: SIM115
    tokenizer = Tokenizer.from_str(json.dumps(Vocabulary(header).tokenizer()))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    assert texts
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
