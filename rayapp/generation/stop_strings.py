"""Ending a completion at a string, which may span several tokens or lie within one."""

from collections.abc import Callable, Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str], decode: Callable[[list[int]], str]) -> None:
        self._strings, self._decode = strings, decode
        # Each token has a byte or more, so a string that has just ended lies within so many.
        self._window = 2 + max((len(one.encode()) for one in strings), default=0)

    def reached(self, ids: list[int]) -> bool:
        """The end alone is quick to decode, but may begin otherwise than it does within the whole."""
        return bool(self._strings) and self._occur_in(ids[-self._window :]) and self._occur_in(ids)

    def cut(self, text: str) -> str:
        """The text before the first of the strings."""
        return min((text.partition(one)[0] for one in self._strings), key=len, default=text)

    def _occur_in(self, ids: list[int]) -> bool:
        text = self._decode(ids)
        return any(one in text for one in self._strings)
