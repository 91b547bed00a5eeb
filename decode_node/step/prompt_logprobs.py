"""A prompt's logprobs, kept until its first token: a stream that is interrupted has sent none."""

from collections.abc import Iterable

from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.decode_pb2 import Tokens

# Under 1 MB. A message is serialised with the GIL held, so a large one would stall every stream.
_LOGPROBS_IN_A_MESSAGE = 1 << 16


class PromptLogprobs:
    def __init__(self, alternatives: int) -> None:
        self.alternatives = alternatives
        self.messages = [Tokens()]

    def extend(self, entries: Iterable[TokenLogprobs]) -> None:
        for entry in entries:
            if len(self.messages[-1].prompt_logprobs) * len(entry.top) >= _LOGPROBS_IN_A_MESSAGE:
                self.messages.append(Tokens())
            self.messages[-1].prompt_logprobs.append(entry)
