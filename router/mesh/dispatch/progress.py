"""The tokens that a request has had so far, and the call that resumes it from there."""

from dataclasses import replace

from kvrelay.internal.scheduling.pictures import announced, features_key
from kvrelay.internal.scheduling.prefix_keys import block_keys, prefix_salt
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, TokenLogprobs
from kvrelay.v1.decode_pb2 import DecodeRequest, PrefillTarget, Tokens
from kvrelay.v1.prefill_pb2 import ChainLink, PromptPicture
from router.mesh.nodes.call import Interrupted
from router.mesh.routing.candidate import BrokenChain, Demand
from router.mesh.routing.estimate import Route
from router.requests.request import ValidRequest


class Progress:
    def __init__(self, request: ValidRequest) -> None:
        self.output_token_ids: list[int] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self._request = request
        self._demand: Demand | None = None

    @property
    def num_tokens(self) -> int:
        return len(self._request.prompt_token_ids) + len(self.output_token_ids)

    @property
    def top_prompt_logprobs(self) -> int | None:
        """If set, the decode node must compute every position, whatever is cached."""
        return None if self.output_token_ids else self._request.top_prompt_logprobs

    def demand(self) -> Demand:
        """Returns what the next attempt needs. It hashes every token, so the result is kept."""
        if self._demand is None or self._demand.tokens != self.num_tokens:
            self._demand = self._build_demand()
        return self._demand

    def note_attempt(self, call_id: str, route: Route) -> None:
        """Keeps the attempt's chain, which a retry may mend unless a token has come since."""
        chain = None
        if route.upstream:
            addresses = [leg.node.address for leg in route.chain]
            chain = BrokenChain(call_id, addresses, ends=[leg.end for leg in route.chain])
        self._demand = replace(self.demand(), broken_chain=chain)

    def decode_request(self, call_id: str, route: Route, max_stall_seconds: float) -> DecodeRequest:
        request = self._request
        target = None
        if route.prefill:
            prefill = route.prefill.node
            chain = [
                ChainLink(address=leg.node.peer_address, expected=leg.node.identity, end=leg.end)
                for leg in route.upstream
            ]
            target = PrefillTarget(
                address=prefill.peer_address, expected=prefill.identity, chain=chain
            )
        return DecodeRequest(
            request_id=call_id,
            expected=route.decode.node.identity,
            prompt_token_ids=request.prompt_token_ids,
            emitted_token_ids=self.output_token_ids,
            sampling=request.sampling,
            max_tokens=request.max_tokens,
            stop_token_ids=sorted(request.stop_token_ids),
            min_tokens=request.options.min_tokens,
            grammar=request.grammar,
            top_logprobs=request.options.top_logprobs,
            top_prompt_logprobs=self.top_prompt_logprobs,
            prefill=target,
            pictures=request.pictures if target else list(map(_without_file, request.pictures)),
            fork_points=request.fork_points if route.decode.node.state_tokens else (),
            age_seconds=request.arrival.age_seconds,
            priority=request.options.priority,
            tenant=request.arrival.tenant,
            cache_salt=request.salt,
            adapter=request.adapter,
            max_stall_seconds=max_stall_seconds,
            expected_seconds=route.ttft_seconds,
        )

    def append(self, tokens: Tokens) -> None:
        """Adds a message's tokens, and sets its finish reason if they complete the answer.

        The router judges that itself: a complete answer must never be resumed, even if the node's
        last message is lost.
        """
        output = self.output_token_ids
        if tokens.index != len(output):
            raise Interrupted.by_failure(f"sent token {tokens.index} in place of {len(output)}")
        output.extend(tokens.token_ids)
        if output and output[-1] in self._request.stop_token_ids:
            tokens.finish_reason = FINISH_REASON_STOP
        elif len(output) >= self._request.max_tokens:
            tokens.finish_reason = FINISH_REASON_LENGTH

    def has_outgrown(self, max_model_len: int) -> bool:
        """Whether the answer has met only this limit of a node, and so needs a larger node."""
        unfinished = len(self.output_token_ids) < self._request.max_tokens
        return unfinished and self.num_tokens >= max_model_len

    def _build_demand(self) -> Demand:
        request = self._request
        cacheable = [*request.prompt_token_ids, *self.output_token_ids][:-1]
        # Few open-ended answers reach the end of the context, so a small node may begin one.
        output = len(self.output_token_ids) + 1 if request.open_ended else request.max_tokens
        salt = prefix_salt(request.salt, request.adapter)
        is_scored = self.top_prompt_logprobs is not None
        return Demand(
            tokens=self.num_tokens,
            length=len(request.prompt_token_ids) + output,
            keys=() if is_scored else block_keys(cacheable, salt, pictures=request.pictures),
            pictures=request.pictures,
            picture_keys=[announced(features_key(request.salt, p)) for p in request.pictures],
            adapter=request.adapter,
            arrival=request.arrival.at,
            priority=request.options.priority,
            tenant=request.arrival.tenant,
        )


def _without_file(picture: PromptPicture) -> PromptPicture:
    """Returns what a decode node needs of a picture whose KV it has."""
    return PromptPicture(
        positions=picture.positions, digest=picture.digest, rope_positions=picture.rope_positions
    )
