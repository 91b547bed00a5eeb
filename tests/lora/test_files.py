"""What --lora-modules takes, and what it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.adapters import open_adapters
from kvrelay.internal.errors import SetupError
from launcher.arguments.flags import as_arguments
from launcher.processes.ranks import check_ranks
from launcher.settings import ServeSettings
from tests.engine.harness import BUILDS, make_backend
from tests.launcher.arguments.parsing import parse, refusal
from tests.lora.adapters import train_adapter

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture
def copy(folders, tmp_path):
    return shutil.copytree(folders["qv"], tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / WEIGHTS)


def load(base, folder):
    model = OpenedModel.of(EngineSettings(model=str(base), lora_modules=(f"mine={folder}",)))
    make_backend(BUILDS[0], model.program, model.precision, model.source)


def digest_of(folder, name="a"):
    return open_adapters([f"{name}={folder}"])[0].digest


def test_the_digest_follows_the_results_and_not_the_name_or_the_place(folders, copy):
    original = digest_of(folders["qv"])
    edit_config(copy, base_model_name_or_path="elsewhere", lora_dropout=0.3)
    assert digest_of(copy, "b") == original
    edit_config(copy, lora_alpha=9)
    rescaled = digest_of(copy)
    edit_tensors(copy, {B: torch.ones(64, 8)})
    assert len({original, rescaled, digest_of(copy)}) == 3


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora true"),
        ({"bias": "lora_only"}, 'bias "lora_only"'),
        ({"lora_bias": True}, "lora_bias true"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens\.\S+, which is not LoRA of a linear"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_another_kind_that_peft_saves_is_refused_by_name(quick_model, tmp_path, config, named):
    folder = train_adapter(quick_model, tmp_path, **{"target_modules": ["q_proj"]} | config)
    with pytest.raises(SetupError, match=f"adapter mine .*{named}.*merge_and_unload"):
        load(quick_model, folder)


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        ({"peft_type": "IA3"}, {}, 'peft_type "IA3"'),
        ({"task_type": "SEQ_CLS"}, {}, 'task_type "SEQ_CLS"'),
        ({"use_a_later_variant": True}, {}, "use_a_later_variant"),
        ({"r": 4}, {}, "another rank"),
        ({"lora_alpha": "much"}, {}, "malformed adapter_config.json"),
        ({"alpha_pattern": {"(": 1}}, {}, "malformed adapter_config.json"),
        ({}, {B: None}, "only one of lora_A and lora_B"),
        ({}, {A: torch.ones(8, 65)}, r"for another model: its \S+q_proj is \[64, 65\]"),
        ({}, {B: torch.full((64, 8), torch.nan)}, "not finite"),
        (
            {},
            {name.replace(".0.", ".9."): torch.ones(8, 8) for name in (A, B)},
            "layers.9.self_attn.q_proj, which is not a linear of this model",
        ),
        (
            {"rank_pattern": {"0.self_attn.q_proj": 513}},
            {A: torch.ones(513, 64), B: torch.ones(64, 513)},
            "rank 513, and the most is 512",
        ),
    ],
)
def test_a_wrong_adapter_is_explained(quick_model, copy, config, tensors, complaint):
    edit_config(copy, **config)
    edit_tensors(copy, tensors)
    with pytest.raises(SetupError, match=f"adapter mine .*{complaint}"):
        load(quick_model, copy)


def test_missing_and_damaged_files_are_explained(quick_model, copy):
    def refuses(path, complaint):
        with pytest.raises(SetupError, match=complaint):
            open_adapters([f"a={path}"])

    refuses(copy / "absent", "does not exist")
    refuses(copy / WEIGHTS, "Give the folder")
    refuses(copy / "adapter.gguf", "is a GGUF file")
    refuses(quick_model, "has no adapter_config.json")
    (copy / WEIGHTS).write_bytes((copy / WEIGHTS).read_bytes()[:-1])
    refuses(copy, "is cut off")
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    refuses(copy, "adapter_model.bin, which can run code")


def test_two_adapters_cannot_share_a_name(folders):
    with pytest.raises(SetupError, match="two adapters the name a"):
        open_adapters([f"a={folders['qv']}", f"a={folders['rs']}"])


def test_the_flag_takes_vllms_forms_and_reaches_a_child():
    as_json = '{"name": "c", "path": "org/c", "base_model_name": "m"}'
    words = "--enable-lora", "--lora-modules", "a=./x,y", "b=/r=8", as_json
    settings = parse(ServeSettings, "m", *words)
    assert settings.lora_modules == ("a=./x,y", "b=/r=8", "c=org/c")
    assert parse(ServeSettings, *as_arguments(settings)) == settings


@pytest.mark.parametrize(
    "value", ["./folder", "a=", "=b", '{"name": "a"}', '{"name": 1, "path": 2}']
)
def test_a_value_without_a_name_and_a_path_is_refused(value):
    assert "expected NAME=PATH" in refusal(ServeSettings, "m", "--lora-modules", value)


def test_ranks_refuse_adapters_by_name():
    with pytest.raises(SetupError, match="cannot be used with --lora-modules"):
        check_ranks(EngineSettings(model="m", tensor_parallel_size=2, lora_modules=("a=b",)))
