"""Made-up requests, and when each is due."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from launcher.clients.settings import BenchSettings

# Each is one token in the common vocabularies, so no tokenizer is needed to aim at a length.
_WORDS = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work government
number night point home water room mother area money story fact month lot right study book eye job
word business issue side kind head house service friend father power hour game line end member law
car city name team minute idea body back face level office door health person art war history party
result change morning reason research girl moment air teacher force"""
_CHAT_TOKENS = (30, 300)
_QUESTION_TOKENS = 30
_QUESTIONS_A_DOCUMENT = 3
_EVERY_NTH_IS_RAG = 5


class Planned(NamedTuple):
    kind: str
    due_seconds: float
    prompt: str


def plan(settings: BenchSettings, seed: int) -> list[Planned]:
    """Makes the run's requests. Arrivals are a Poisson process, and do not wait for answers."""
    draw = random.Random(seed)
    questions = _questions(draw, settings.document_tokens)
    due = 0.0
    requests = []
    for index in range(1, settings.num_prompts + 1):
        if settings.load == "rag" or (settings.load == "mixed" and index % _EVERY_NTH_IS_RAG == 0):
            requests.append(Planned("rag", due, next(questions)))
        else:
            words = _text(draw, draw.randint(*_CHAT_TOKENS))
            requests.append(Planned("chat", due, f"{words}\n\nWrite a story with those words."))
        due += draw.expovariate(settings.request_rate)
    return requests


def _questions(draw: random.Random, document_tokens: int) -> Iterator[str]:
    while True:
        document = _text(draw, document_tokens)
        for _ in range(_QUESTIONS_A_DOCUMENT):
            yield f"{document}\n\nWhat does that say about {_text(draw, _QUESTION_TOKENS)}?"


def _text(draw: random.Random, tokens: int) -> str:
    return " ".join(draw.choices(_WORDS.split(), k=tokens))
