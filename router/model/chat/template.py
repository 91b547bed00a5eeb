"""Renders a chat with the model's Jinja template, in a sandbox, as transformers would."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.model_files import refuse_lfs_pointer
from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from router.errors import InvalidRequest
from router.model.chat import fitting
from router.model.chat.contents import Content, MarkedChat
from router.model.chat.fitting import Step
from router.model.pictures import TemplateParts
from router.requests.schema import Json


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], placeholder: str = "") -> None:
        """`placeholder` is what it writes for a picture, if the model takes any."""
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
        try:
            template = environment.from_string(source, {**helpers, **special_tokens})
            self._takes_tools = "tools" in meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Give a working one with --chat-template."
            ) from error
        self._template = TemplateParts(template.render, placeholder)
        # Tried out, since a template may drop a system message without a word.
        plain = self._keeps("user")
        self._lacks_system = plain and not self._keeps("system", "user")
        self._lacks_late_system = plain and not (
            self._keeps("system", "system", "user")
            and self._keeps("system", "user", "system", "assistant", "user")
        )

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, file: str | None, placeholder: str = ""
    ) -> "ChatTemplate | None":
        """Loads the template in `file`, or else the model's own. A base model has none."""
        source = _read(user_path(file)) if file else _own_template(checkpoint)
        return None if source is None else cls(source, special_tokens(checkpoint), placeholder)

    @classmethod
    def load_for_tools(cls, checkpoint: Checkpoint, placeholder: str = "") -> "ChatTemplate | None":
        """Loads the second template that some models, such as Hermes, have for chats with tools."""
        source = _own_template(checkpoint, "tool_use")
        return None if source is None else cls(source, special_tokens(checkpoint), placeholder)

    def render(self, variables: Json, *, continue_final_message: bool = False) -> str:
        """Returns the prompt's text. `variables` has at least `messages` and `tools`.

        Every text of the chat is in it, or else the chat is refused.
        """
        if self._lacks_system:
            variables = variables | {"messages": fitting.without_system(variables["messages"])}
        elif self._lacks_late_system:
            variables = variables | {"messages": fitting.with_one_system(variables["messages"])}
        if not self._takes_tools:
            variables = fitting.with_plain_tools(variables)
        if continue_final_message:
            return self._render_unfinished(variables)
        return self._run(variables, self._fit(variables))

    def sample(self) -> str:
        """Returns two prompts that show the tokens which frame a turn, and a tool's result."""
        plain = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
        call_id = "abcdefghi"  # as long as Mistral's templates want
        call = {"id": call_id, "type": "function", "function": {"name": "a", "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "a", "tool_call_id": call_id, "name": "a"}
        chats: list[list[Json]] = [plain, [plain[-1], calling, result]]
        prompts = []
        for messages in chats:
            variables = {"messages": messages, "tools": None, "add_generation_prompt": True}
            with suppress(InvalidRequest):
                prompts.append(self.render(variables))
        return "".join(prompts)

    def cuts_text_at(self, marker: str) -> bool:
        """Whether a user's message loses its text before this marker, as in GLM-Z1's template."""
        return self._keeps("user") and not self._keeps("user", ending=f"{marker}a")

    def _render_unfinished(self, variables: Json) -> str:
        """Renders the chat up to the end of its final message's content."""
        # The text is cut at a mark, since a template may trim the message or repeat its words.
        mark = uuid.uuid4().hex
        *earlier, last = variables["messages"]
        marked = variables | {"messages": [*earlier, last | {"content": last["content"] + mark}]}
        steps = self._fit(marked)
        text, found, _ = self._run(marked, steps).partition(mark)
        if not found:
            raise InvalidRequest(
                "The chat template leaves out the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        with suppress(InvalidRequest):  # the template may refuse a final message that is empty
            if not self._run(variables, steps).startswith(text):
                return text.rstrip()
        return text

    def _fit(self, variables: Json) -> list[Step]:
        """Returns the steps after which the template takes the chat, and keeps all of its text.

        For most chats there are none, which costs one rendering. The worst cost about a hundred.
        """
        chat = MarkedChat(variables)
        steps, prompt = self._simplify(chat.variables, fitting.PLAINER_STEPS + fitting.LAST_STEPS)
        missing = chat.missing_from(prompt)
        for kind, mend in fitting.MENDING_STEPS:
            if kind not in missing:
                continue
            with suppress(InvalidRequest):
                mended = _reshaped(chat.variables, [*steps, mend])
                more, prompt = self._simplify(mended, fitting.PLAINER_STEPS)
                still_missing = chat.missing_from(prompt)
                if still_missing < missing:
                    steps += [mend, *more]
                    missing = still_missing
        if Content.DOCUMENT in missing:
            raise InvalidRequest(
                "The chat template leaves out documents, or their text. Put it in a message.",
                param="documents",
                code="unsupported_parameter",
            )
        if missing:
            what = min(kind.value for kind in missing)
            raise InvalidRequest(f"The chat template would leave out {what}.", param="messages")
        return steps

    def _simplify(self, variables: Json, steps: Sequence[Step]) -> tuple[list[Step], str]:
        """Takes steps until the template accepts the chat. Returns those taken, and the prompt."""
        try:
            return [], self._run(variables)
        except InvalidRequest:
            taken = []
            for step in steps:
                plainer = step(variables)
                if plainer != variables:
                    variables = plainer
                    taken.append(step)
                    with suppress(InvalidRequest):
                        return taken, self._run(variables)
            raise

    def _run(self, variables: Json, steps: Sequence[Step] = ()) -> str:
        reshaped = _reshaped(variables, steps)
        try:
            return self._template.render(reshaped)
        except Exception as error:  # a template is a program, and odd messages break it in any way
            raise InvalidRequest(
                f"The chat template cannot render these messages: {error}", param="messages"
            ) from error

    def _keeps(self, *roles: str, ending: str = "") -> bool:
        """Whether every message of a chat with these roles reaches the prompt."""
        marks = {uuid.uuid4().hex: role for role in roles}
        messages = [{"role": role, "content": mark + ending} for mark, role in marks.items()]
        try:
            text = self._template.render({"messages": messages, "add_generation_prompt": True})
        except Exception:
            return False
        return all(mark in text for mark in marks)


def _reshaped(variables: Json, steps: Sequence[Step]) -> Json:
    for step in steps:
        variables = step(variables)
    return variables


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns the text of `bos_token`, `eos_token` and their like."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in checkpoint.read_json(file, required=False).items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


def _own_template(checkpoint: Checkpoint, name: str = "default") -> str | None:
    own_file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
    if (path := checkpoint.folder / f"{own_file}.jinja").exists():
        return _read(path)
    for file in ("chat_template.json", "tokenizer_config.json"):
        source = checkpoint.read_json(file, required=False).get("chat_template")
        entries = source if isinstance(source, list) else [{"name": "default", "template": source}]
        templates = {each["name"]: each["template"] for each in entries}
        if templates.get(name) is not None:
            return str(templates[name])
    return None


def _read(path: Path) -> str:
    try:
        refuse_lfs_pointer(path)
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read the chat template: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
