"""An answer as a row of blocks, each opened, added to and closed: the shape of the newer APIs."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from router.answers.delta import Delta
from router.answers.generation import Generation
from router.api.http.base.format import B, ReplyFormat
from router.model.served_model import Model

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def content(self) -> str:
        return "".join(self.pieces)


class BlockFormat(ReplyFormat[B]):
    """Writes an answer of one choice as blocks. A subclass spells the events of each step."""

    def __init__(self, model: Model, generation: Generation, body: B) -> None:
        super().__init__(model, generation, body)
        self.blocks: list[Block] = []
        self.latest = Delta(0, "")
        self._started = False

    def events(self, delta: Delta) -> str:
        return "".join(self._events(delta))

    def _events(self, delta: Delta) -> Iterator[str]:
        yield self._start_once()
        self.latest = delta
        # What continues the open call goes first, or the text that follows it would close it.
        first_new = next((i for i, call in enumerate(delta.calls) if call.id), len(delta.calls))
        for call in delta.calls[:first_new]:
            yield from self._extend(call.arguments)
        prose: dict[Kind, str] = {"reasoning": delta.reasoning, "text": delta.text}
        for kind, piece in prose.items():
            if piece and not (self.blocks and self.blocks[-1].kind == kind):
                yield from self._begin(Block(len(self.blocks), kind))
            yield from self._extend(piece)
        for call in delta.calls[first_new:]:
            if call.id:
                yield from self._begin(Block(len(self.blocks), "call", call.id, call.name))
            yield from self._extend(call.arguments)
        if delta.finish_reason:
            if not self.blocks:  # clients read the first block without looking
                yield from self._begin(Block(0, "text"))
            yield self._close(self.blocks[-1])

    def _start_once(self) -> str:
        if self._started:
            return ""
        self._started = True
        return self._start()

    def _begin(self, block: Block) -> Iterator[str]:
        if self.blocks:
            yield self._close(self.blocks[-1])
        self.blocks.append(block)
        yield self._open(block)

    def _extend(self, piece: str) -> Iterator[str]:
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield self._add(self.blocks[-1], piece)

    @abstractmethod
    def _start(self) -> str: ...

    @abstractmethod
    def _open(self, block: Block) -> str: ...

    @abstractmethod
    def _add(self, block: Block, piece: str) -> str: ...

    @abstractmethod
    def _close(self, block: Block) -> str: ...
