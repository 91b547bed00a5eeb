"""Seeded requests, and the check that a disturbed answer equals an undisturbed one."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.inference_pb2 import GenerateRequest, GenerationOptions, TokenIds
from kvrelay.v1.inference_pb2_grpc import InferenceStub

_TOKEN_IDS = range(1000, 2000)  # ordinary tokens of every test model
TIE = 0.001  # between the top two scores, within which rounding may pick either
_LOGPROB_TOLERANCE = 0.005


class Job(NamedTuple):
    seed: int  # even ones are greedy
    prompt_tokens: int
    output_tokens: int

    def request(self, salt: str) -> GenerateRequest:
        ids = random.Random(self.seed).choices(_TOKEN_IDS, k=self.prompt_tokens)
        options = GenerationOptions(
            max_tokens=self.output_tokens,
            temperature=0.8 * (self.seed % 2),
            seed=self.seed,
            ignore_eos=True,
            top_logprobs=2,
            cache_salt=salt,
        )
        return GenerateRequest(tokens=TokenIds(ids=ids), options=options)


class Stream:
    """Reads an answer in the background. Unless it is given a salt, it finds nothing cached."""

    def __init__(self, stub: InferenceStub, job: Job, salt: str = "") -> None:
        self.job = job
        self.tokens: list[TokenLogprobs] = []
        self.times: list[float] = []  # of its messages
        self.cached_tokens = 0
        self.left = False
        self.call = stub.Generate(job.request(salt or uuid.uuid4().hex))
        reader = ThreadPoolExecutor(1)
        self._read = reader.submit(self._read_all)
        reader.shutdown(wait=False)

    def result(self) -> list[TokenLogprobs]:
        """Raises if the stream failed."""
        self._read.result()
        return self.tokens

    def leave(self) -> None:
        self.left = True
        self.call.cancel()

    def _read_all(self) -> None:
        counted = 0
        for response in self.call:
            self.times.append(time.monotonic())
            self.tokens += response.logprobs
            counted, self.cached_tokens = (
                response.usage.completion_tokens,
                response.usage.cached_tokens,
            )
        if not counted == len(self.tokens) == self.job.output_tokens:
            raise RuntimeError(f"{self.job} gave {len(self.tokens)} tokens, and usage {counted}.")


def agree(answer: list[TokenLogprobs], expected: list[TokenLogprobs]) -> bool:
    """Logprobs count too, since a little wrong KV may not change a token."""
    for ours, theirs in zip(answer, expected, strict=True):
        if ours.chosen.token_id != theirs.chosen.token_id:
            best, second = theirs.top
            return best.logprob - second.logprob < TIE and ours.chosen.token_id == second.token_id
        if abs(ours.chosen.logprob - theirs.chosen.logprob) > _LOGPROB_TOLERANCE:
            return False
    return True
