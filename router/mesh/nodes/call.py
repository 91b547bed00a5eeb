"""One Decode.Generate call, and the ways in which it can fail."""

import asyncio
from collections.abc import AsyncGenerator

import grpc

from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse, Interruption, Tokens
from router.errors import InvalidRequest


class Interrupted(Exception):
    """An attempt has ended before the answer did."""

    def __init__(self, interruption: Interruption) -> None:
        self.interruption = interruption

    @classmethod
    def by_failure(cls, detail: str) -> "Interrupted":
        return cls(Interruption(detail=detail))


class Hung(Interrupted):
    """The node is silent or stuck, and may yet recover."""


class Call:
    """An open call to a decode node. It is the lease on the nodes' memory until it is cancelled."""

    def __init__(self, rpc: "grpc.aio.UnaryStreamCall[DecodeRequest, DecodeResponse]") -> None:
        self._rpc = rpc
        self._error: Exception | None = None

    def cancel(self, error: Exception | None = None) -> None:
        """Ends the call. The first `error` that is given is raised in the call's reader."""
        self._error = self._error or error
        self._rpc.cancel()

    async def tokens(self) -> AsyncGenerator[Tokens, None]:
        """Yields the node's messages, and raises when they end: a reader stops at the finish."""
        try:
            async for response in self._rpc:
                if response.HasField("interruption"):
                    raise Interrupted(response.interruption)
                if response.HasField("tokens"):
                    yield response.tokens
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:  # every node would say the same
                raise InvalidRequest(f"The decode node refused: {error.details()}") from error
            raise Interrupted.by_failure(f"{error.code().name}: {error.details()}") from error
        except asyncio.CancelledError:
            # grpcio raises this for a cancelled call too, though nobody cancelled its reader.
            task = asyncio.current_task()
            if self._error and task and not task.cancelling():
                raise self._error from None
            raise
        raise Interrupted.by_failure("the stream ended early")
