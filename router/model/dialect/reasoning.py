"""The markers that models put around their reasoning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class ReasoningState(Enum):
    """Where the prompt leaves the model."""

    OPEN = auto()  # inside its reasoning
    OPTIONAL = auto()  # free to begin reasoning, or to answer at once
    OVER = auto()  # past its reasoning, or without any


@dataclass(frozen=True)
class ReasoningStyle:
    names: tuple[str, ...]  # for --reasoning-parser
    template_sign: str | None  # a chat template that holds this text has this style
    openers: tuple[str, ...]
    closers: tuple[str, ...]
    answer_tags: tuple[str, ...] = ()  # what opens the answer after a thought, and may close it
    in_content: bool = False  # the template takes a past thought only within a message's content
    # For each reasoning_effort that the model was not trained on, the nearest that it was.
    efforts: Mapping[str, str] = field(default_factory=dict, hash=False)

    def state_after(self, prompt_tail: str) -> ReasoningState:
        tail = prompt_tail.rstrip()
        if tail.endswith(self.openers):
            return ReasoningState.OPEN
        return ReasoningState.OVER if tail.endswith(self.closers) else ReasoningState.OPTIONAL


# Of those that fit, the first whose sign is in the template is taken, or else the last.
STYLES = (
    ReasoningStyle(
        names=("openai_gptoss",),
        template_sign="<|channel|>",
        openers=("<|channel|>analysis<|message|>",),
        closers=("<|end|>",),
        answer_tags=("<|start|>assistant<|channel|>final<|message|>",),
        efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
    ReasoningStyle(
        names=("gemma4",),
        template_sign="<|channel>",
        openers=("<|channel>thought",),
        closers=("<channel|>",),
    ),
    ReasoningStyle(
        names=("granite",),
        template_sign="<response></response>",
        openers=("<think>",),
        closers=("</think>",),
        answer_tags=("<response>", "</response>"),
    ),
    ReasoningStyle(
        names=("granite",),
        # By name only: under a grammar, any "Here is" would lead the model into a thought.
        template_sign=None,
        openers=("Here is my thought process:", "Here's my thought process:"),
        closers=("Here is my response:", "Here's my response:"),
    ),
    ReasoningStyle(
        names=("mistral",),
        template_sign="[THINK]",
        openers=("[THINK]",),
        closers=("[/THINK]",),
        in_content=True,
    ),
    ReasoningStyle(
        names=("qwen3", "deepseek_r1", "deepseek_v3", "glm45"),
        template_sign="think>",
        openers=("<think>",),
        closers=("</think>",),
    ),
)
