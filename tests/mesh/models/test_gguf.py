"""A GGUF file by itself, through a router, a prefill node and a decode node."""

import openai
import pytest

from tests.support.models.checkpoints import load_oracle, oracle_logprobs
from tests.support.models.gguf_files import converted, write_gguf
from tests.support.serve import serve


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--tensor-parallel-size=2", "--prefill-nodes=0"]])
def test_a_split_file_answers_as_its_original_does(quick_model, tmp_path, flags):
    path = write_gguf(tmp_path / "m.gguf", *converted(quick_model), max_tensors=20)
    prompt = list(range(100, 300))
    with serve(path, "--dtype=float32", *(flags or ["--disaggregate=always"])) as mesh:
        answer = mesh.generate(prompt, max_tokens=8)
        with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="none") as client:
            messages = [{"role": "user", "content": "Hello"}]
            chat = client.chat.completions.create(model=str(path), messages=messages, max_tokens=2)

    assert (answer.prefill == "local") == bool(flags)
    logprobs, tokens = oracle_logprobs(load_oracle(quick_model), prompt, answer.tokens).max(1)
    assert answer.tokens == tokens.tolist()
    ours = [entry.top[0].logprob for entry in answer.logprobs]
    assert ours == pytest.approx(logprobs.tolist(), abs=1e-3)
    assert chat.usage.prompt_tokens > 20  # with the template's own system message
