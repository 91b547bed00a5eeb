"""Takes a picture through a vision tower, a short piece at a time, and on into the decoder."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from engine.encode_pass import no_cache, run_uncached
from engine.full_pass import piece_rows
from engine.graph.backend import Backend, Capacity, Workspace
from engine.graph.batch import Batch, Entry
from engine.graph.program import Program, Table, Value
from engine.models.decoder import Decoder
from engine.models.vision.tower import Pieces, Tower
from kvrelay.internal.pictures.processor import Pixels
from kvrelay.internal.scheduling.pictures import Pictures, overlapping


class PicturePasses:
    """Runs a tower's programs. Several pictures may be under way, each with its own activations."""

    def __init__(
        self,
        tower: Tower,
        backends: Mapping[str, Backend],
        tables: Mapping[Table, Tensor],
        dtype: torch.dtype,
        threads: int,
    ) -> None:
        """`backends` are by the names of their programs. Attention is as exact as `dtype`."""
        self.tables = tables
        self._tower = tower
        self._backends = backends
        self._dtype = dtype
        self._threads = threads

    def encode(self, pixels: Pixels) -> Pieces:
        """Yields after each piece, and returns the features, [feature token, width]."""
        return self._tower.encode(self, torch.from_numpy(pixels))

    def __call__(self, name: str, inputs: Sequence[Tensor], lengths: Sequence[int] = ()) -> Pieces:
        """Runs one program, as the tower's `Run`."""
        backend = self._backends[name]
        program = backend.program
        rows = len(inputs[0])
        batch = Batch([Entry([0] * length, 0, [0]) for length in lengths or [rows]])
        tile_rows = min(rows, piece_rows(self._threads))
        workspace = backend.workspace(Capacity(rows, tile_rows, len(batch.firsts), samples=0))
        for value, given in zip(program.inputs, inputs, strict=True):
            workspace.view(value).copy_(given)
        workspace.load(batch, no_cache(program, self._dtype))
        yield from run_uncached(backend, workspace, batch, self._threads)
        return workspace.view(program.output).clone()


def embedded_ids(decoder: Decoder, tokens: Sequence[int], pictures: Pictures) -> Sequence[int]:
    """Returns the ids that a decoder looks up for a prompt's tokens."""
    if decoder.feature_row_id is None or not pictures:
        return tokens
    ids = list(tokens)
    for picture in pictures:
        span = slice(picture.positions.begin, picture.positions.end)
        feature_id = ids[span.start]
        ids[span] = [decoder.feature_row_id if each == feature_id else each for each in ids[span]]
    return ids


def fill_decoder_inputs(
    decoder: Decoder,
    program: Program,
    tokens: Sequence[int],
    begin: int,
    pictures: Pictures,
    features: Sequence[Tensor],
    workspace: Workspace,
) -> None:
    """Fills the inputs of a pass that computes a prompt's `tokens` from `begin` on.

    `pictures` are all of the prompt's, and `features` those of the ones that reach into the pass.
    """
    rows = range(begin, len(tokens))
    mask, placed, others = _decoder_inputs(program)
    workspace.view(mask).zero_()
    for picture, its_features in zip(
        overlapping(pictures, begin, rows.stop), features, strict=True
    ):
        span = torch.tensor(tokens[picture.positions.begin : picture.positions.end])
        its_rows = (span == span[0]).nonzero()[:, 0] + picture.positions.begin - begin
        uncached = its_rows >= 0
        workspace.view(mask)[its_rows[uncached]] = 1
        workspace.view(placed)[its_rows[uncached]] = its_features[uncached]
    for value, given in zip(others, decoder.row_inputs(tokens, pictures, rows), strict=True):
        workspace.view(value).copy_(given)


def _decoder_inputs(program: Program) -> tuple[Value, Value, list[Value]]:
    """Returns the mask, all of the features, and any inputs that are a family's own."""
    args = program.calls("add_features")[0].args
    others = {value.id: value for value in program.inputs}
    return others.pop(args["mask"].id), others.pop(args["features"].id), list(others.values())
