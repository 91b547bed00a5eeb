"""Whisper's programs and rules, against transformers on random weights."""

import json

import pytest
import torch

from decode_node.settings import DecodeSettings
from engine.loading.speech import load_whisper
from engine.models.whisper import read_whisper_config
from engine.speech.decoding import Decoding, DecodingOptions
from engine.speech.spectrogram import log_mel
from kvrelay.internal.errors import SetupError
from tests.speech.models import (
    FIRST_TIMESTAMP,
    SPECIAL,
    babble,
    features,
    load_oracle,
    oracle_tokens,
    save_whisper,
)

PROMPT = list(range(40, 59))  # as long as it may be
# Our options, and transformers' for the same.
CASES = [
    ({}, {}),
    ({"timestamps": True}, {"return_timestamps": True}),
    ({"language": "de", "translate": True}, {"language": "de", "task": "translate"}),
    ({"prompt": PROMPT}, {"prompt_ids": torch.tensor([SPECIAL["startofprev"], *PROMPT])}),
]


def load(folder, slots=8, **flags):
    usual = {"model": str(folder), "dtype": "float32", "pin_threads": False}
    return load_whisper(DecodeSettings(**usual | flags), slots)


def finish(generator):
    while True:
        try:
            next(generator)
        except StopIteration as end:
            return end.value


def decode(model, sounds, options):
    """Each piece joins a step after the one before it."""
    decodings = [Decoding(model.spec, DecodingOptions(**each)) for each in options]
    waiting = list(zip(decodings, sounds, strict=True))
    while not all(each.is_finished for each in decodings):
        if waiting:
            decoding, sound = waiting.pop(0)
            states = finish(model.encoder.run(torch.tensor(sound) / 32768))
            finish(model.decoder.add(decoding, states))
        model.decoder.step()
        for each in decodings:
            if each.is_finished:
                model.decoder.remove(each)
    return decodings


def output_of(tokens):
    """Leaves out the prompt, which ends in the last special token."""
    last = max(i for i, token in enumerate(tokens) if 256 <= token < FIRST_TIMESTAMP)
    return tokens[last + 1 :]


@pytest.fixture(scope="module")
def model(whisper_folder):
    return load(whisper_folder)


@pytest.fixture(scope="module")
def expected(whisper_folder):
    oracle = load_oracle(whisper_folder)
    options = ({"task": "transcribe"} | theirs for _, theirs in CASES)
    return [oracle_tokens(oracle, babble(9, seed), **each) for seed, each in enumerate(options)]


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers(bins):
    sound = babble(7)
    ours = log_mel(torch.tensor(sound) / 32768, bins)
    torch.testing.assert_close(ours, features(sound, bins)[0].T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_batch_gives_transformers_tokens(whisper_folder, model, expected, kernels):
    if kernels == "reference":  # on one thread, since torch's would spin on a busy machine
        model = load(whisper_folder, kernels=kernels, cpus=model.host.cpus[:1])
    assert (model.kernels == "reference") == (kernels == "reference")
    sounds = [babble(9, seed) for seed in range(len(CASES))]
    decodings = decode(model, sounds, [ours for ours, _ in CASES])
    assert [each.output for each in decodings] == list(map(output_of, expected))
    assert all(SPECIAL[d.language] in tokens for d, tokens in zip(decodings, expected, strict=True))
    assert sum(token >= FIRST_TIMESTAMP for token in decodings[1].output) > 2


def test_the_odds_are_those_of_transformers(whisper_folder, model):
    sound = babble(4)
    (ours,) = decode(model, [sound], [{"language": "en"}])
    oracle = load_oracle(whisper_folder)
    prompt = [SPECIAL[n] for n in ("startoftranscript", "en", "transcribe", "notimestamps")]
    drawn = ours.output + [SPECIAL["endoftext"]] * ours.has_ended
    with torch.no_grad():
        inputs = torch.tensor([prompt + drawn[:-1]])
        logits = oracle(features(sound), decoder_input_ids=inputs).logits[0]
    no_speech = logits[0].softmax(0)[SPECIAL["nospeech"]]
    assert ours.no_speech_prob == pytest.approx(float(no_speech), rel=1e-2)
    logits[:, oracle.generation_config.suppress_tokens] = -torch.inf
    logits[3, oracle.generation_config.begin_suppress_tokens] = -torch.inf
    logprobs = logits[3:].log_softmax(1)[range(len(drawn)), drawn]
    mean = float(logprobs.sum()) / (len(ours.output) + 1)
    assert ours.avg_logprob == pytest.approx(mean, abs=1e-3)


def test_a_draw_depends_on_its_seed_and_not_on_the_batch(model):
    hot = [{"temperature": 2.0, "seed": seed} for seed in (1, 2, 1)]
    first, second, again = decode(model, [babble(2)] * 3, hot)
    assert first.output == again.output != second.output


def test_a_piece_keeps_its_own_sound_if_another_leaves_while_it_joins(model):
    (alone,) = decode(model, [babble(9, seed=1)], [{}])
    leaving, joining = (Decoding(model.spec, DecodingOptions()) for _ in range(2))
    states = [finish(model.encoder.run(torch.tensor(babble(9, seed)) / 32768)) for seed in (0, 1)]
    finish(model.decoder.add(leaving, states[0]))
    tiles = model.decoder.add(joining, states[1])
    next(tiles)
    model.decoder.remove(leaving)
    finish(tiles)
    while not joining.is_finished:
        model.decoder.step()
    model.decoder.remove(joining)
    assert (joining.output, joining.avg_logprob) == (alone.output, pytest.approx(alone.avg_logprob))


def test_prompts_that_do_not_fit_in_one_step_take_turns(model):
    decodings = [Decoding(model.spec, DecodingOptions(prompt=PROMPT)) for _ in range(5)]
    states = finish(model.encoder.run(torch.tensor(babble(2)) / 32768))
    for decoding in decodings:
        finish(model.decoder.add(decoding, states))
    for _ in range(6):
        model.decoder.step()
    for decoding in decodings:
        model.decoder.remove(decoding)
    first, *_, last = (each.output for each in decodings)
    assert 0 < len(last) < len(first) and last == first[: len(last)]


@pytest.mark.slow
def test_an_english_model_with_128_bins_and_its_own_head(tmp_path):
    folder = save_whisper(tmp_path, multilingual=False, num_mel_bins=128, tie_word_embeddings=False)
    (ours,) = decode(load(folder), [babble(5)], [{}])
    assert ours.language == "en"
    assert ours.output == output_of(oracle_tokens(load_oracle(folder), babble(5)))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"activation_function": "relu"}, "activation_function"),
        ({"max_source_positions": 500}, "max_source_positions"),
        ({"decoder_attention_heads": 5}, "must divide"),
        ({"quantization_config": {"quant_method": "awq"}}, "Quantised"),
    ],
)
def test_a_config_that_changes_the_maths_is_refused(whisper_folder, change, named):
    config = json.loads((whisper_folder / "config.json").read_text())
    with pytest.raises(SetupError, match=named):
        read_whisper_config(config | change)


@pytest.mark.parametrize(
    ("flags", "named"),
    [({"tensor_parallel_size": 2}, "ranks"), ({"kv_cache_memory_bytes": 1000}, "at least")],
)
def test_flags_that_cannot_be_followed_are_refused(whisper_folder, flags, named):
    with pytest.raises(SetupError, match=named):
        load(whisper_folder, **flags)
