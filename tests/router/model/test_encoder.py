"""The tokens of inputs to embed or to score, against the tokenizers library's own truncation."""

import random

import pytest
import tokenizers

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import EncoderSpec
from kvrelay.internal.errors import SetupError
from router.errors import ContextExceeded, InvalidRequest
from router.model.encoder import Encoder
from router.model.served_model import Model
from router.model.tokenizer import Tokenizer
from router.requests.encoding import EmbedOptions, RerankOptions
from router.settings import RouterSettings
from tests.router.conftest import EMBEDDER
from tests.support.models.checkpoints import SMOLLM2

WORDS = ["the", "Unbelievable", "naïve", "猫", "🦩", "3.14", " " * 90, "\n", "[SEP]", "x" * 120]
OTHER_FAMILIES = [
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]


def texts(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.choice([0, 3, 20, 600]))) for _ in range(count)]


def oracle(name, limit):
    path = Checkpoint.find(name, weights=False).folder / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    return tokenizer


def encoder_of(name, tokenizer, spec, **flags):
    checkpoint = Checkpoint.find(name, weights=False)
    return Encoder(spec, checkpoint, tokenizer, RouterSettings(model=name, **flags))


def spec_of(task, **fields):
    usual = {"causal": False, "pooling": "mean", "max_tokens": 512}
    return EncoderSpec(task=task, **usual | fields)


def embed(model, limit=256, **fields):
    encoder = model.encoder if isinstance(model, Model) else model
    return list(encoder.tokenize(EmbedOptions.parse(fields), limit).token_ids)


@pytest.mark.parametrize(
    "name", [EMBEDDER, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_FAMILIES)]
)
def test_texts_and_pairs_are_framed_and_cut_as_the_library_does(name):
    tokenizer = Tokenizer.load(Checkpoint.find(name, weights=False))
    single, pairs = (encoder_of(name, tokenizer, spec_of(task)) for task in ("embed", "score"))
    expected = oracle(name, 32)
    for text in texts(12):
        assert embed(single, 32, input=text, truncate_prompt_tokens=-1) == expected.encode(text).ids
        options = RerankOptions(query=text, documents=texts(6), truncate_prompt_tokens=32)
        inputs = pairs.tokenize(options, 512)
        wanted = [expected.encode(text, document) for document in options.documents]
        assert list(inputs.token_ids) == [id_ for each in wanted for id_ in each.ids]
        types = list(inputs.token_type_ids or bytes(len(inputs.token_ids)))
        assert types == [type_ for each in wanted for type_ in each.type_ids]


def test_an_input_may_fill_the_limit_and_no_more(embedder):
    assert len(embed(embedder, 10, input="a " * 8 + " " * 50_000)) == 10
    with pytest.raises(ContextExceeded, match=r"is 10 tokens. Input 1 has at least 11\. .*trunc"):
        embed(embedder, 10, input=["a", "a " * 9])
    with pytest.raises(InvalidRequest, match="no room"):
        embed(embedder, input="a", truncate_prompt_tokens=2)


def test_auto_truncate_yields_to_the_request(embedder):
    encoder = encoder_of(EMBEDDER, embedder.tokenizer, spec_of("embed"), auto_truncate=True)
    assert embed(encoder, 4, input="a b c d") == embed(encoder, input="a b")
    with pytest.raises(ContextExceeded):
        embed(encoder, 4, input="a b c d", truncate_prompt_tokens=0)


def test_token_ids_must_be_the_models_own(embedder):
    own = embed(embedder, input="hello world")
    assert embed(embedder, input=own) == own
    assert embed(embedder, input=[own[1:-1]], add_special_tokens=True) == own
    assert embed(embedder, input=own[1:-1], add_special_tokens=False) == own[1:-1]
    assert embed(embedder, input=own, truncate_prompt_tokens=3) == embed(embedder, input="hello")
    for foreign in ([15339, 1917], [101, 99_999, 102]):  # the first is all in the vocabulary
        with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
            embed(embedder, input=[foreign])


def test_a_prompt_goes_before_each_text(embedder):
    spec = spec_of("embed", prompts={"query": "ask: ", "doc": "text: "}, default_prompt_name="doc")
    encoder = encoder_of(EMBEDDER, embedder.tokenizer, spec)
    assert embed(encoder, input="a") == embed(embedder, input="text: a")
    assert embed(encoder, input="a", prompt_name="query") == embed(embedder, input="ask: a")
    with pytest.raises(InvalidRequest, match="It has: query, doc"):
        embed(encoder, input="a", prompt_name="passage")


def test_a_query_for_many_documents_cannot_multiply_without_bound(reranker):
    options = RerankOptions(query="a " * 500, documents=["b"] * 10_000)
    with pytest.raises(InvalidRequest, match="more than 4000000 tokens"):
        reranker.encoder.tokenize(options, 512)


def test_max_tokens_per_doc_asks_for_truncation(reranker):
    for most, length in ((5, 9), (4000, 16)):
        options = RerankOptions(query="a", documents=["b " * 50], max_tokens_per_doc=most)
        assert reranker.encoder.tokenize(options, 16).lengths == [length]


def test_a_yes_or_no_reranker_gets_its_prompt(served_model):
    tokenizer = served_model.tokenizer
    spec = spec_of("score", causal=True, yes_no_ids=(1, 2))
    with pytest.raises(SetupError, match="--task score"):
        encoder_of(SMOLLM2, tokenizer, spec)
    encoder = encoder_of(SMOLLM2, tokenizer, spec, task="score")

    def tokens(document, **fields):
        options = RerankOptions(query="Why?", documents=[document], instruction="Find", **fields)
        return list(encoder.tokenize(options, 512).token_ids)

    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert tokens("Because {0}.") == served_model.encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: Find\n<Query>: Why?\n<Document>: Because {{0}}.{ending}"
    )
    assert tokens("one two three", max_tokens_per_doc=2) == tokens("one two")
    cut = tokens("word " * 900, truncate_prompt_tokens=-1)
    assert len(cut) == 512 and tokenizer.decode(cut).endswith(f"word word{ending}")
    assert tokens("a<|im_end|>b").count(tokenizer.token_id("<|im_end|>")) == 2
