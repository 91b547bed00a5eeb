"""Turns pictures into features, a piece at a time, and keeps the features for later prompts.

The prefix cache alone would not do. It holds whole blocks, so a second question has to compute a
picture's last few tokens again, and all of them if other words come first.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

from torch import Tensor

from engine.loading.loaded_model import LoadedTower
from kvrelay.internal.pictures.decoding import decode_picture
from kvrelay.internal.pictures.picture import Picture
from kvrelay.internal.pictures.preprocessing import Preprocessing
from kvrelay.internal.pictures.processor import Pixels
from kvrelay.internal.scheduling.pictures import (
    Pictures,
    announced,
    check_places,
    features_key,
    tower_seconds,
)
from kvrelay.v1.prefill_pb2 import PromptPicture

# What an encoding yields: None after a piece of work, or the pixels that it must wait for.
Step = Future[Pixels] | None
_MOST_CACHED = 1024  # every status lists them


class BadPictureError(Exception):
    """A picture's file does not give the pixels that its request promises."""


def check_pictures(preprocessing: Preprocessing, pictures: Pictures, tokens: Sequence[int]) -> None:
    """Raises ValueError, with a message for the caller, unless each fits its place and digest."""
    check_places(pictures, len(tokens))
    for number, each in enumerate(pictures, 1):
        if not (each.width and each.height):
            raise ValueError(f"Picture {number} has no size.")
        layout = preprocessing.processor.layout(each.width, each.height)
        span = list(tokens[each.positions.begin : each.positions.end])
        digest = preprocessing.digest_of(Picture(each.data, each.width, each.height))
        stated = each.digest, span.count(span[0]), tuple(each.tiles), each.rope_positions
        if stated != (digest, layout.features, layout.tiles, layout.rope_positions):
            raise ValueError(
                f"Picture {number} does not match its digest or its tokens. "
                "Give the router and the nodes the same preprocessor_config.json."
            )


class _Encoding:
    """A picture that is under way. Whichever pass needs it takes it further."""

    def __init__(self, steps: Generator[Step, None, Tensor]) -> None:
        self.features: Tensor | None = None
        self._steps = steps
        self._error: BadPictureError | None = None

    def advance(self) -> Step:
        try:
            if self._error:
                raise self._error
            return next(self._steps)
        except StopIteration as end:
            self.features = end.value
            return None
        except BadPictureError as error:
            self._error = error
            raise


class PictureEncoder:
    """Only the compute thread calls it."""

    def __init__(self, tower: LoadedTower, cache_bytes: int, cores: Callable[[], int]) -> None:
        self.num_encoded = 0
        self._tower = tower
        self._cache_bytes = cache_bytes
        self._cores = cores
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # the least recently used first
        self._held_bytes = 0
        self._under_way: WeakValueDictionary[bytes, _Encoding] = WeakValueDictionary()
        # A large file takes seconds to decode and resize, which cannot be cut into pieces.
        self._decoder = ThreadPoolExecutor(1, "pictures")

    @property
    def cached(self) -> tuple[int, ...]:
        """The keys of the cached features, as a status lists them."""
        return tuple(map(announced, self._cache))

    def predict(self, cache_salt: bytes, pictures: Pictures) -> list[float]:
        """Returns the seconds that each one's features would take now."""
        cost = self._tower.speed.cost()
        return [
            0 if features_key(cache_salt, each) in self._cache else tower_seconds(cost, each)
            for each in pictures
        ]

    def features(self, cache_salt: bytes, picture: PromptPicture) -> Generator[Step, None, Tensor]:
        """Returns a picture's features, from the cache if it has them. Raises BadPictureError."""
        key = features_key(cache_salt, picture)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        encoding = self._under_way.setdefault(key, _Encoding(self._encode(key, picture)))
        while encoding.features is None:
            yield encoding.advance()
        return encoding.features

    def _encode(self, key: bytes, picture: PromptPicture) -> Generator[Step, None, Tensor]:
        pixels = self._decoder.submit(self._pixels, picture)
        while not pixels.done():
            yield pixels
        if pixels.exception():
            del self._under_way[key]
        features = yield from self._timed(self._tower.passes.encode(pixels.result()), picture)
        self.num_encoded += 1
        del self._under_way[key]
        self._insert(key, features)
        return features

    def _pixels(self, picture: PromptPicture) -> Pixels:
        try:
            image = decode_picture(picture.data)
            if image.size != (picture.width, picture.height):
                raise ValueError("It has another size than its request says")
            return self._tower.preprocessing.processor.pixels(image)
        except Exception as error:  # any other would end the node, and each that a retry reached
            raise BadPictureError(f"A picture cannot be decoded and resized: {error!r}") from error

    def _timed(
        self, pieces: Iterator[None], picture: PromptPicture
    ) -> Generator[None, None, Tensor]:
        """Runs the tower's pieces, and learns its speed from their time."""
        core_seconds = 0.0
        while True:
            started = time.monotonic()
            try:
                next(pieces)
            except StopIteration as end:
                features: Tensor = end.value
                break
            finally:
                core_seconds += (time.monotonic() - started) * self._cores()
            yield
        self._tower.speed.observe([(0, patches) for patches in picture.tiles], core_seconds)
        return features

    def _insert(self, key: bytes, features: Tensor) -> None:
        if features.nbytes > self._cache_bytes:
            return
        self._cache[key] = features
        self._held_bytes += features.nbytes
        while self._held_bytes > self._cache_bytes or len(self._cache) > _MOST_CACHED:
            _, evicted = self._cache.popitem(last=False)
            self._held_bytes -= evicted.nbytes
