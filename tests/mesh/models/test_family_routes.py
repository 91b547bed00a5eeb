"""Families with unusual attention on every route between real nodes, against transformers."""

import pytest
import tokenizers

from decode_node.step.model_runner import capacity_for
from engine.loading.loader import load_gpu_model
from kvrelay.v1.prefill_pb2 import ChainLink
from tests.engine.harness import slow_but
from tests.states import conftest as of_states
from tests.states.harness import OTHER, VOCABULARY, save_hybrid, tokens
from tests.states.nodes import STEP_TOKENS, WARM, ask, computed, decoder, prefill_node
from tests.support.gpu_stand_in.device import standing_in
from tests.support.scripted import until

PROMPT = tokens(420, 0)  # past every window and chunk, and each point at which queries grow
FAMILIES = ["gemma4_text", "gemma4", "gpt_oss", "llama4", "ministral3", "smollm3", "glm4_moe"]


@pytest.fixture(scope="module", params=slow_but(FAMILIES, ["gemma4_text"]))
def folder(request, tmp_path_factory):
    folder = save_hybrid(tmp_path_factory.mktemp("family"), request.param)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


# These fixtures build on `folder`.
settings = of_states.settings
engine = of_states.engine
check = of_states.check


@pytest.fixture(scope="module")
def cached_of(check):
    """Asserts that an answer has transformers' logprobs, and returns its cached tokens."""

    def cached_of(answer, prompt):
        check(answer, prompt)
        return answer.messages[0].cached_tokens

    return cached_of


@pytest.mark.parametrize("on_gpu", slow_but([False, True], [False]), ids=["cpu", "gpu"])
async def test_cold_extended_forked_and_local(engine, settings, cached_of, on_gpu):
    model = engine(0)
    if on_gpu:
        with standing_in():
            on_card = settings(device="cuda", kernels="torch")
            model = load_gpu_model(on_card, capacity_for(4, STEP_TOKENS))
    async with prefill_node(engine(1)) as prefill, decoder(model) as decode:
        for prompt, node, cached in (
            (PROMPT, prefill, 0),
            (PROMPT + OTHER, prefill, 416),
            (PROMPT[:300] + OTHER, prefill, 288),
            (PROMPT + OTHER[::-1], None, 416),
            (PROMPT[::-1], None, 0),
        ):
            assert cached_of(await ask(decode, prompt, node), prompt) == cached


async def test_a_chain(engine, cached_of):
    async with (
        prefill_node(engine(1)) as first,
        prefill_node(engine(2)) as last,
        decoder(engine(0)) as decode,
    ):
        target = last.target | {"chain": [ChainLink(end=224, **first.target)]}
        answer = await decode.generate(
            prompt_token_ids=PROMPT, prefill=target, top_logprobs=VOCABULARY
        )
        cached_of(answer, PROMPT)
        assert [await computed(node) for node in (first, last)] == [224, len(PROMPT) - 1 - 224]


@pytest.mark.parametrize("holder", slow_but(["prefill", "decode"], ["prefill"]))
async def test_a_restore_from_disk(engine, cached_of, tmp_path, holder):
    store = {"kv_store_dir": str(tmp_path)}
    remote = holder == "prefill"
    for prompt, cached in ((PROMPT, 0), (PROMPT + OTHER, 416)):
        async with (
            prefill_node(engine(1), **store if remote else {}) as prefill,
            decoder(engine(0), **{} if remote else store) as decode,
        ):
            answer = await ask(decode, prompt, prefill if remote else None)
            assert cached_of(answer, prompt) == cached
            assert await computed(decode, prefill) == len(prompt) + len(answer.tokens) - 1 - cached
            await until(lambda: not decode.node.unfinished_work())


async def test_a_stream_resumes_on_another_node(engine, cached_of):
    async with prefill_node(engine(1)) as prefill:
        async with decoder(engine(0)) as decode:
            whole = await ask(decode, PROMPT, prefill, WARM, max_tokens=40)
        emitted = whole.tokens[:21]
        async with decoder(engine(2)) as other:
            rest = await ask(other, PROMPT, prefill, WARM, max_tokens=40, emitted_token_ids=emitted)
    assert rest.tokens == whole.tokens[21:]
    cached_of(rest, PROMPT + emitted)
