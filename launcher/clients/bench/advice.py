"""Which side of a mesh held a run back, from its requests and the growth of its nodes' counters.

Replicas shorten queues. Only cores make a single prompt, or a single stream, faster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.units import format_seconds
from launcher.clients.api import Json
from launcher.clients.bench.outcome import Outcome, Targets

_ENOUGH = 0.9  # of the requests are within the targets
_PROMPT_BOUND = 0.3  # of a decode node's compute goes on prompts
_PROMPTS_STALL = 0.03  # the same, which is enough to stall a stream now and then
_HEADROOM = "Raise --request-rate to find the limit."


class Advice(NamedTuple):
    bottleneck: Literal["none", "prefill", "decode", "link"]
    add: Literal["nothing", "replicas", "cores", "bandwidth"]
    reason: str


@dataclass(frozen=True)
class Usage:
    before: list[Json]  # from /mesh
    after: list[Json]
    seconds: float

    def nodes(self, *roles: str) -> list[Json]:
        return [node for node in self.after if node["role"] in roles and node["state"] != "down"]

    def grown(self, counter: str, *roles: str) -> float:
        """Sums a counter's growth over the nodes. One that has fallen is of a restarted node."""
        earlier = {node["address"]: node[counter] for node in self.before}
        pairs = [(earlier.get(node["address"], 0), node[counter]) for node in self.nodes(*roles)]
        return float(sum(now - then if now >= then else now for then, now in pairs))

    def prompt_share_on_decode(self) -> float:
        return self.grown("prompt_seconds", "decode") / (self.grown("busy_seconds", "decode") or 1)

    def seconds_alone(self, begin: int, end: int, *roles: str) -> float:
        """Predicts the time for those positions on the fastest node, by its own cost model."""
        terms = ("fixed_seconds", "per_token_seconds", "per_token_squared_seconds")
        costs = [Cost(*(node["cost"][term] for term in terms)) for node in self.nodes(*roles)]
        return min((cost.seconds(begin, end) for cost in costs), default=0)


def advise(outcomes: Sequence[Outcome], targets: Targets, usage: Usage) -> Advice | None:
    """Names the bottleneck, or returns None if requests failed for other reasons than load."""
    served = [each for each in outcomes if not each.error]
    refused = sum(each.status == 429 for each in outcomes)
    if not served or len(served) + refused < _ENOUGH * len(outcomes):
        return None
    late = [each for each in served if each.ttft > targets.ttft]
    if sum(each.meets(targets) for each in served) >= _ENOUGH * (len(served) + refused):
        advice = _for_stalls(served, targets, usage)
    elif sum(each.mean_gap > targets.gap for each in served) > len(late) + refused:
        advice = _for_gaps(targets, usage, _PROMPT_BOUND)
    else:
        advice = _for_first_tokens(late, targets, usage)
    if advice.bottleneck == "prefill" and not usage.nodes("prefill"):
        return advice._replace(reason=f"{advice.reason} This mesh prefills on its decode nodes.")
    return advice


def _for_stalls(served: Sequence[Outcome], targets: Targets, usage: Usage) -> Advice:
    """Judges a run that met its targets by its single gaps, which a mean hides."""
    stalls = [each.worst_gap for each in served if each.worst_gap > targets.gap]
    if not stalls:
        return Advice("none", "nothing", _HEADROOM)
    seen = (
        f"Mean gaps are within the target, but {len(stalls)} of {len(served)} streams "
        f"stalled for longer, the worst for {format_seconds(max(stalls))}."
    )
    if len(served) - len(stalls) >= _ENOUGH * len(served):
        return Advice("none", "nothing", f"{seen} That is too few to show a cause. {_HEADROOM}")
    advice = _for_gaps(targets, usage, _PROMPTS_STALL)
    return advice._replace(reason=f"{seen} {advice.reason}")


def _for_gaps(targets: Targets, usage: Usage, prompt_bound: float) -> Advice:
    if (alone := usage.seconds_alone(0, 1, "decode")) > targets.gap:
        reason = f"Even one stream alone needs {1000 * alone:.0f} ms a token."
        return Advice("decode", "cores", f"{reason} --quantization helps too.")
    if (share := usage.prompt_share_on_decode()) >= prompt_bound:
        reason = f"Decode nodes spent {share:.0%} of their compute on prompts, between tokens."
        return Advice("prefill", "replicas", f"{reason} A lower --max-stall-ms helps too.")
    return Advice("decode", "replicas", "Too many streams share each step.")


def _for_first_tokens(late: Sequence[Outcome], targets: Targets, usage: Usage) -> Advice:
    both = "prefill", "decode"
    alone = [usage.seconds_alone(each.cached_tokens, each.prompt_tokens, *both) for each in late]
    if 2 * sum(seconds > targets.ttft for seconds in alone) > len(late):
        reason = f"Most late prompts would be late alone: the longest needs {max(alone):.1f} s."
        return Advice("prefill", "cores", reason)

    for_turn, for_room = (usage.grown("waited_seconds", role) for role in both)
    if usage.prompt_share_on_decode() >= _PROMPT_BOUND:  # they waited for other prompts there too
        for_turn += for_room
        for_room = 0
    parts = {
        Advice("prefill", "replicas", "waiting for other prompts"): for_turn,
        Advice("decode", "replicas", "waiting for a decode node's room or steps"): for_room,
        Advice("prefill", "cores", "computing the prompts"): usage.grown("prompt_seconds", *both),
        Advice("link", "bandwidth", "sending KV, which --kv-wire-dtype int8 halves"): (
            usage.grown("exposed_transfer_seconds", "decode")
        ),
    }
    most = max(parts, key=parts.__getitem__)
    share = parts[most] / (sum(parts.values()) or 1)
    return most._replace(reason=f"Of the time to first token, {share:.0%} went on {most.reason}.")
