"""Reads what the server's routes answer."""

import json
import re
from collections.abc import Iterator
from typing import Any

from . import _native
from ._errors import Error, InvalidRequest
from ._requests import Requests

Answer = dict[str, Any]


class Answers:
    """Those to one call."""

    def __init__(self, requests: Requests, call: _native.Call) -> None:
        self._requests = requests
        self._call = call
        self._wholes: list[Any] = [None] * len(requests.bodies)
        self.missing = len(requests.bodies)

    def take_chunks(self) -> Iterator[Answer]:
        """What is new in a stream."""
        for index, text, streamed, last in self._call.take():
            self.missing -= last
            for event in text.split(b"\n\n") if streamed else [text]:
                if (data := event.removeprefix(b"data: ")) not in (b"", b"[DONE]"):
                    yield self._read(index, data)

    def take_wholes(self) -> int:
        """Keeps the answers that have arrived, and counts them."""
        messages = self._call.take()
        for index, text, _, _ in messages:
            self._wholes[index] = self._read(index, text)
        self.missing -= len(messages)
        return len(messages)

    def result(self) -> Any:
        if self._requests.batch is None:
            return self._wholes[0]
        # A prompt with several choices is answered by a list.
        return [one for whole in self._wholes for one in (whole if isinstance(whole, list) else [whole])]

    def _read(self, index: int, text: bytes) -> Any:
        answer = json.loads(text)
        if not isinstance(answer, dict) or "error" not in answer:
            return answer
        error = answer["error"]
        if error["code"] != 400:
            raise Error(error["message"])
        message = _as_argument(error["message"])
        if self._requests.batch is not None:
            message = f"{self._requests.batch}[{index}]: {message.removeprefix(self._requests.batch + ': ')}"
        raise InvalidRequest(message, error["param"] and _as_argument(error["param"]))


def _as_argument(text: str) -> str:
    """What the routes call text is the argument prompt."""
    return re.sub(r"^text\b", "prompt", text)
