"""A random Whisper with a token for each byte, sound for it, and transformers as its oracle."""

import io
import wave

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

RATE = 16_000
LANGUAGES = ("en", "de", "fr")
_NAMES = (
    *("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
)
SPECIAL = {name: 256 + index for index, name in enumerate(_NAMES)}
FIRST_TIMESTAMP = SPECIAL["notimestamps"] + 1
MAX_TOKENS = 40


def save_whisper(folder, multilingual=True, **changes):
    end = SPECIAL["endoftext"]
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    ids["decoder_start_token_id"] = SPECIAL["startoftranscript"]
    sizes = {
        "vocab_size": FIRST_TIMESTAMP + 1501,
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_attention_heads": 1,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 80,
        "max_target_positions": MAX_TOKENS,
        "init_std": 0.3,  # large enough that the output depends on the sound
    }
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**ids | sizes | changes))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros
            parameter.data += torch.randn_like(parameter) * 0.2
    model.model.decoder.embed_tokens.weight.data[:256] *= 2  # or timestamps would outnumber text
    languages = {
        "lang_to_id": {f"<|{code}|>": SPECIAL[code] for code in LANGUAGES},
        "task_to_id": {task: SPECIAL[task] for task in ("transcribe", "translate")},
    }
    model.generation_config = GenerationConfig(
        **ids | (languages if multilingual else {}),
        is_multilingual=multilingual,
        max_length=MAX_TOKENS,
        no_timestamps_token_id=SPECIAL["notimestamps"],
        prev_sot_token_id=SPECIAL["startofprev"],
        max_initial_timestamp_index=50,
        suppress_tokens=[*range(0, 256, 3), *range(end + 1, FIRST_TIMESTAMP - 1)],
        begin_suppress_tokens=[*range(1, 256, 3), end],
    )
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _NAMES])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def load_oracle(model):
    return WhisperForConditionalGeneration.from_pretrained(model, dtype="float32").eval()


def features(samples, bins=80):
    extractor = WhisperFeatureExtractor(feature_size=bins)
    return extractor(samples / 32768, sampling_rate=RATE, return_tensors="pt").input_features


def oracle_tokens(oracle, samples, **options):
    """What one greedy pass of transformers gives: its prompt, and then its output."""
    inputs = features(samples, oracle.config.num_mel_bins)
    tokens = oracle.generate(inputs, force_unique_generate_call=True, **options)[0].tolist()
    return tokens[:-1] if tokens[-1] == oracle.config.eos_token_id else tokens


def babble(seconds, seed=0):
    """Tones that change five times a second, and never stop for as long as a pause."""
    generator = np.random.default_rng(seed)
    syllable = np.arange(RATE // 5)
    tones = generator.uniform(0.15, 1.5, (round(5 * seconds), 1))
    envelope = np.exp(-syllable / 1600)
    return (9000 * envelope * np.sin(tones * syllable)).astype(np.int16).ravel()


def silence(seconds):
    return np.zeros(round(RATE * seconds), np.int16)


def wav(*parts):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(np.concatenate(parts).tobytes())
    return file.getvalue()
