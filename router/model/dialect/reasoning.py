"""The markers that models put around their reasoning."""

from dataclasses import dataclass
from enum import Enum, auto


class Thought(Enum):
    """Where the prompt leaves the model."""

    OPEN = auto()
    OPTIONAL = auto()
    OVER = auto()


@dataclass(frozen=True)
class Reasoning:
    names: tuple[str, ...]  # for --reasoning-parser
    sign: str | None  # a chat template that holds this text has this style
    openers: tuple[str, ...]
    closers: tuple[str, ...]
    answer_tags: tuple[str, ...] = ()  # around the answer that follows a thought

    def after(self, prompt_tail: str) -> Thought:
        tail = prompt_tail.rstrip()
        if tail.endswith(self.openers):
            return Thought.OPEN
        return Thought.OVER if tail.endswith(self.closers) else Thought.OPTIONAL


# Of those that fit, the first whose sign is in the template is taken, or else the last.
STYLES = (
    Reasoning(
        names=("granite",),
        sign="<response></response>",
        openers=("<think>",),
        closers=("</think>",),
        answer_tags=("<response>", "</response>"),
    ),
    Reasoning(
        names=("granite",),
        # By name only: under a grammar, any "Here is" would lead the model into a thought.
        sign=None,
        openers=("Here is my thought process:", "Here's my thought process:"),
        closers=("Here is my response:", "Here's my response:"),
    ),
    Reasoning(names=("mistral",), sign="[THINK]", openers=("[THINK]",), closers=("[/THINK]",)),
    Reasoning(
        names=("qwen3", "deepseek_r1", "deepseek_v3", "glm45"),
        sign="think>",
        openers=("<think>",),
        closers=("</think>",),
    ),
)
