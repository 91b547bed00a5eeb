"""How likely a draft model's tokens are to be accepted, learnt from those that were checked."""

_FIRST_HIT_RATE = 0.75
_BINS = 8
# The weight of one checked token in the moving average of a bin, of a stream and of the node.
_BIN_RATE = 0.02
_STREAM_RATE = 0.05
_NODE_RATE = 0.01
# Without drafts nothing is learnt, so each such step moves a stream's hit rate towards a high one.
_HOPEFUL_HIT_RATE = 0.85
_RECOVERY_RATE = 0.005


class Acceptance:
    """What a node has learnt from all its streams."""

    def __init__(self) -> None:
        self.hit_rate = _FIRST_HIT_RATE  # a new stream starts with it
        self._chances = [0.25 + 0.75 * (index + 0.5) / _BINS for index in range(_BINS)]

    def chance(self, confidence: float) -> float:
        """Predicts whether a token is accepted, if those before it are.

        `confidence` is the probability that the draft model itself gave the token.
        """
        return self._chances[_bin_of(confidence)]

    def observe(self, confidence: float, hit: bool) -> None:
        index = _bin_of(confidence)
        self._chances[index] += (hit - self._chances[index]) * _BIN_RATE
        self.hit_rate += (hit - self.hit_rate) * _NODE_RATE


class HitRate:
    """The share of one stream's drafted tokens that have been right of late."""

    def __init__(self, value: float) -> None:
        self.value = value

    def observe(self, hit: bool) -> None:
        self.value += (hit - self.value) * _STREAM_RATE

    def recover(self) -> None:
        """Lets a step go by without a draft. So a stream whose drafts failed is tried again."""
        self.value += (_HOPEFUL_HIT_RATE - self.value) * _RECOVERY_RATE


def _bin_of(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
