"""A call to a node, and the ways in which it can fail."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc

from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse, Interruption, Tokens
from router.errors import InvalidRequest

R = TypeVar("R")

# How a node refuses a call with one reply, which another node may take.
_UNARY_CAUSES = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: Interruption.CAUSE_FULL,
    grpc.StatusCode.ABORTED: Interruption.CAUSE_DRAINING,
}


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
    """An open call to a node. It is the lease on the nodes' memory until it is cancelled."""

    def __init__(self, rpc: grpc.aio.Call) -> None:
        self._rpc = rpc
        self._error: Exception | None = None

    def cancel(self, error: Exception | None = None) -> None:
        """Ends the call. The first `error` that is given is raised in the call's reader."""
        self._error = self._error or error
        self._rpc.cancel()

    @contextmanager
    def _reading(
        self, role: str, causes: dict[grpc.StatusCode, Interruption.Cause.ValueType]
    ) -> Iterator[None]:
        """Turns gRPC's errors into the router's own."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            code = error.code()
            if code == grpc.StatusCode.INVALID_ARGUMENT:  # every node would say the same
                raise InvalidRequest(f"The {role} node refused: {error.details()}") from error
            detail = f"{code.name}: {error.details()}"
            cause = causes.get(code, Interruption.CAUSE_UNSPECIFIED)
            raise Interrupted(Interruption(cause=cause, detail=detail)) from error
        except asyncio.CancelledError:
            # grpcio raises this for a cancelled call too, though nobody cancelled its reader.
            task = asyncio.current_task()
            if self._error and task and not task.cancelling():
                raise self._error from None
            raise


class GenerateCall(Call):
    _rpc: "grpc.aio.UnaryStreamCall[DecodeRequest, DecodeResponse]"

    async def tokens(self) -> AsyncGenerator[Tokens, None]:
        """Yields the node's messages, and raises when they end: a reader stops at the finish."""
        with self._reading("decode", causes={}):
            async for response in self._rpc:
                if response.HasField("interruption"):
                    raise Interrupted(response.interruption)
                if response.HasField("tokens"):
                    yield response.tokens
        raise Interrupted.by_failure("the stream ended early")


class UnaryCall(Call, Generic[R]):
    _rpc: "grpc.aio.UnaryUnaryCall[Any, R]"

    async def response(self, role: str) -> R:
        with self._reading(role, _UNARY_CAUSES):
            return await self._rpc
