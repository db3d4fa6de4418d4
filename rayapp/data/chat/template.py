"""Render a chat template as transformers does, without importing it, and escape special tokens in users' text."""

import datetime
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.sandbox

from rayapp.data.chat.turns import Turn, turn
from rayapp.data.read.formats import Unreadable
from rayapp.errors import UserError, brief

NONCE = "QZX7KQ"
"""Begins every placeholder and marker. Letters and digits pass through any filter of a template."""
# Today's date would make a step's tokens depend on when they were prepared.
_DATE = datetime.datetime(2026, 1, 1)


class Template:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime, **variables}
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            cause = error.message
            raise UserError(f"Line {error.lineno} of the chat template is not Jinja: {cause}") from None
        self._globals = {"documents": None, **self._compiled.globals}
        # Templates that are made for images too may take content only as a list of parts.
        self._takes_parts = False
        if not self._shows_text():
            self._takes_parts = True
            self._takes_parts = self._shows_text()

    def render(self, turns: list[Turn], tools: list[Any] | None, prompt: bool = False) -> str:
        if self._takes_parts:
            turns = [one | {"content": [{"type": "text", "text": one["content"] or ""}]} for one in turns]
        variables = self._globals | {"messages": turns, "tools": tools, "add_generation_prompt": prompt}
        try:
            # Half the time of `render`, which merges the globals anew through a ChainMap.
            context = self._compiled.new_context(variables, shared=True)
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # A template is a program, and may raise anything.
            cause = brief(error).rstrip(".")
            raise Unreadable(f"the chat template refuses this conversation: {cause}") from None

    def _shows_text(self) -> bool:
        with suppress(Unreadable):
            return NONCE in self.render([turn("user", NONCE)], None)
        return False


class Escaper:
    """Swaps the spellings of special tokens for placeholders, so that a record's text opens no turn."""

    def __init__(self, special: Iterable[str]) -> None:
        self._spellings = [NONCE, *special]
        self._placeholders = {one: f"{NONCE}S{number}X" for number, one in enumerate(self._spellings)}
        self._spelling = any_of(self._spellings)
        self._placeholder = re.compile(rf"{NONCE}S(\d+)X")
        self._initials = {one[0] for one in self._spellings[1:]}

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            if NONCE in value or any(map(value.__contains__, self._initials)):
                return self._spelling.sub(lambda match: self._placeholders[match[0]], value)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(one) for key, one in value.items()}
        return [self.escape(one) for one in value] if isinstance(value, list) else value

    def escape_turn(self, one: Turn) -> Turn:
        """Escape a turn, and remove its weight, which a template should not see."""
        if len(one) - ("weight" in one) == 2:
            return turn(one["role"], self.escape(one["content"]))
        return {key: self.escape(value) for key, value in one.items() if key != "weight"}

    def escaped_in(self, text: str) -> set[str]:
        numbers = set(self._placeholder.findall(text)) - {"0"} if NONCE in text else ()
        return {self._spellings[int(number)] for number in numbers}

    def unescape(self, text: str) -> str:
        if NONCE not in text:
            return text
        return self._placeholder.sub(lambda match: self._spellings[int(match[1])], text)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of the spellings."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Caches whether an attribute is safe. That depends only on its name and type, and takes most of a rendering."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _GenerationBlocks(jinja2.ext.Extension):
    """Ignores the `generation` blocks with which some templates mark replies, since they differ in what they mark."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
