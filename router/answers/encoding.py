"""The answer to a request to embed or to score."""

import numpy as np

from kvrelay.internal.checkpoint.task import EncoderSpec
from router.errors import ApiError
from router.mesh.dispatch.encode import EncodeDispatch, Rows
from router.requests.encoding import EmbedOptions, EncodeOptions, PairOptions
from router.telemetry.encode_report import EncodeReport

_SMALLEST_NORM = 1e-12  # as in torch's normalize


class Encoding:
    """A request's inputs on their way to the nodes, which hear of them when `rows` is awaited."""

    def __init__(
        self,
        options: EncodeOptions,
        spec: EncoderSpec,
        dispatch: EncodeDispatch,
        report: EncodeReport,
    ) -> None:
        self.options = options
        self.arrival = dispatch.arrival
        self.prompt_tokens = len(dispatch.inputs.token_ids)
        self._spec = spec
        self._dispatch = dispatch
        self._report = report

    @property
    def headers(self) -> dict[str, str]:
        headers = self.arrival.headers
        if self._dispatch.addresses:
            headers["x-kvrelay-prefill"] = self._dispatch.addresses[-1]
        return headers

    async def rows(self) -> Rows:
        """Returns each input's embedding, or its score as a row of one."""
        with self._report.open() as traceparent:
            rows = await self._dispatch.rows(traceparent, self._report.add)
            if not np.isfinite(rows).all():
                message = "The model's output is not finite. Try its nodes with --dtype float32."
                raise ApiError(message, code="not_finite")
        options = self.options
        if isinstance(options, EmbedOptions):
            rows = rows[:, : options.dimensions]
            normalize = self._spec.normalize if options.normalize is None else options.normalize
            return _normalized(rows) if normalize else rows
        assert isinstance(options, PairOptions)
        return _sigmoid(rows) if options.use_activation else rows


def ranking(scores: Rows, top_n: int) -> list[tuple[int, float]]:
    """Returns the best documents' indices and scores. Equal ones keep their order."""
    ranked = sorted(enumerate(scores[:, 0].tolist()), key=lambda each: -each[1])
    return ranked[: top_n or None]


def _normalized(rows: Rows) -> Rows:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.maximum(norms, _SMALLEST_NORM), np.float32)


def _sigmoid(logits: Rows) -> Rows:
    return np.exp(-np.logaddexp(0, -logits))
