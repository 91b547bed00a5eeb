"""Takes a chat's pictures through its template, and gives each its tokens in the prompt.

A picture is a numbered mark in its message's text, so all that reshapes a chat moves it along. For
the template itself a mark becomes an image part. The placeholder that the template writes becomes
the mark again, and at last the family's tokens for a picture of that size.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvrelay.internal.pictures.picture import Picture
from kvrelay.internal.pictures.preprocessing import Preprocessing
from kvrelay.internal.pictures.processor import Layout, Processor
from kvrelay.v1.prefill_pb2 import PromptPicture, Range
from router.errors import InvalidRequest
from router.model.control_tokens import ControlTokens
from router.requests.chat import Chat
from router.requests.schema import Json

_STEM = f"p{secrets.token_hex(6)}x"  # letters and digits, which no template escapes
_MARK = re.compile(rf"{_STEM}(\d+)x")


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    pictures: Sequence[PromptPicture] = ()

    def truncated(self, length: int) -> "EncodedPrompt":
        """Keeps the last tokens. A picture that would be cut goes as a whole."""
        cut = max(len(self.token_ids) - length, 0)
        spans = (each.positions for each in self.pictures)
        cut = next((span.end for span in spans if span.begin < cut < span.end), cut)
        kept = [PromptPicture() for each in self.pictures if each.positions.begin >= cut]
        for copy, picture in zip(reversed(kept), reversed(self.pictures), strict=False):
            copy.CopyFrom(picture)
            copy.positions.begin -= cut
            copy.positions.end -= cut
        return EncodedPrompt(self.token_ids[cut:], kept)


def pictures_of(chat: Chat) -> list[Picture]:
    """Returns a chat's pictures, by the numbers of their marks."""
    return [part for each in chat.messages for part in each.parts if isinstance(part, Picture)]


def with_marks(variables: Json, chat: Chat) -> Json:
    """Returns a chat's template variables with a mark in the place of each picture."""
    marks = (f"{_STEM}{number}x" for number in itertools.count())
    messages = list(variables["messages"])
    for index, message in enumerate(chat.messages):
        if message.parts:
            texts = (part if isinstance(part, str) else next(marks) for part in message.parts)
            messages[index] = messages[index] | {"content": "".join(texts)}
    return variables | {"messages": messages}


def picture_tokens(processor: Processor) -> ControlTokens:
    """Returns the tokens that no text beside a picture may spell, however trusted it is."""
    return ControlTokens({processor.placeholder, processor.feature_token}, markers=())


class TemplateParts:
    """Gives a template each message's content in the form that it takes."""

    def __init__(self, render: Callable[[Json], str], placeholder: str) -> None:
        """`placeholder` is what it writes for a picture, or empty for a model of text alone."""
        self._render = render
        self._placeholder = placeholder
        # Idefics3's template reads a string as a list of parts, and so leaves it out.
        self._needs_parts = _STEM not in self._probe(_STEM) and _STEM in self._probe([_text(_STEM)])
        written = self._probe([_text(_STEM), {"type": "image"}, _text(_STEM)]).split(_STEM)
        self._takes_images = len(written) == 3 and bool(placeholder) and placeholder in written[1]
        # Many templates take parts only from a user, so other roles get what it writes for one.
        self._inline = written[1] if self._takes_images else placeholder

    def render(self, variables: Json) -> str:
        """Returns the prompt, with its pictures' marks. Raises ValueError if it would lose one."""
        contents = (message["content"] for message in variables["messages"])
        marks = [mark[0] for content in contents for mark in _MARK.finditer(content)]
        if not (marks or self._needs_parts):
            return self._render(variables)
        prompt = self._render(variables | {"messages": list(map(self._fit, variables["messages"]))})
        if not marks:
            return prompt
        first, *others = prompt.split(self._placeholder)
        if len(others) != len(marks):
            raise ValueError(f"it writes {len(others)} placeholders for {len(marks)} pictures")
        return first + "".join(mark + text for mark, text in zip(marks, others, strict=True))

    def _fit(self, message: Json) -> Json:
        texts = _MARK.split(message["content"])[::2]
        if len(texts) > 1 and self._takes_images and message["role"] == "user":
            parts = [part for text in texts for part in ({"type": "image"}, _text(text))][1:]
            return message | {"content": [part for part in parts if part != _text("")]}
        text = self._inline.join(texts)
        return message | {"content": [_text(text)] if self._needs_parts else text}

    def _probe(self, content: str | list[Json]) -> str:
        try:
            return self._render({"messages": [{"role": "user", "content": content}]})
        except Exception:  # a template is a program, and odd messages break it in any way
            return ""


class PromptPictures:
    """The pictures of one rendered prompt, in its order."""

    def __init__(self, preprocessing: Preprocessing, pictures: list[Picture], prompt: str) -> None:
        self._preprocessing = preprocessing
        layouts = [_layout(preprocessing.processor, *each) for each in enumerate(pictures)]
        numbers = list(map(int, _MARK.findall(prompt)))
        self._placed = [(pictures[number], layouts[number]) for number in numbers]
        self.num_features = sum(layout.features for _, layout in self._placed)
        self.text = _MARK.sub(lambda mark: layouts[int(mark[1])].text, prompt)

    def locate(self, token_ids: list[int], feature_id: int) -> list[PromptPicture]:
        """Finds each picture's feature tokens among those of `text`."""
        rows = [row for row, token in enumerate(token_ids) if token == feature_id]
        if len(rows) != self.num_features:
            raise InvalidRequest(
                f"The prompt has {len(rows)} picture tokens, and its pictures take "
                f"{self.num_features}. The chat template or its variables must not write any.",
                param="messages",
            )
        if rows and rows[-1] == len(token_ids) - 1:
            raise InvalidRequest("A prompt cannot end in a picture.", param="messages")
        ends = itertools.accumulate(layout.features for _, layout in self._placed)
        return [
            PromptPicture(
                positions=Range(begin=rows[end - layout.features], end=rows[end - 1] + 1),
                digest=self._preprocessing.digest_of(picture),
                data=picture.data,
                width=picture.width,
                height=picture.height,
                tiles=layout.tiles,
                rope_positions=layout.rope_positions,
            )
            for (picture, layout), end in zip(self._placed, ends, strict=True)
        ]


def _layout(processor: Processor, number: int, picture: Picture) -> Layout:
    try:
        return processor.layout(picture.width, picture.height)
    except ValueError as error:
        size = f"{picture.width} x {picture.height}"
        message = f"The model cannot take picture {number + 1}, which is {size}: {error}"
        raise InvalidRequest(message, param="messages") from error


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
