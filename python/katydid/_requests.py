"""Turns a call's arguments into the bodies that the server's routes take, and check."""

import json
import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from ._errors import InvalidRequest

Body = dict[str, Any]

_CHAT_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}


@dataclass(frozen=True)
class Requests:
    """A list of prompts goes as a request for each, so that it may have any length and shows progress."""

    route: str
    bodies: list[str]
    batch: str | None  # the argument that was such a list
    stream: bool


def plain(value: Any) -> Any:
    """Arrays, tensors and other collections as lists and dicts. What they hold is left as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | list):
        return list(value)
    return value


def to_json(value: Any) -> str:
    def convert(unknown: Any) -> Any:
        if (converted := plain(unknown)) is unknown:
            raise TypeError(f"a value of type {type(unknown).__name__} cannot be given to the engine")
        return converted

    try:
        return json.dumps(value, default=convert, allow_nan=False, separators=(",", ":"))
    except ValueError as error:
        raise InvalidRequest(
            f"NaN, infinity and lists that hold themselves cannot be given: {error}"
        ) from None


def _given(arguments: Mapping[str, Any]) -> Body:
    return {name: plain(value) for name, value in arguments.items() if value is not None}


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(plain(value[0]), list)


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list) or (name == "token_ids_logprob" and not _is_nested(value)):
        return [f"{value}_{index}" for index in range(count)] if name == "rid" else [value] * count
    if len(value) != count:
        message = f"{name} must have one entry for each of the {count} prompts, but has {len(value)}"
        raise InvalidRequest(message, name)
    return [plain(entry) for entry in value]


def _split(body: Body, batch: str | None) -> list[Body]:
    if batch is None:
        return [body]
    count = len(body["text" if batch == "prompt" else batch])
    columns = [_one_each(name, value, count) for name, value in body.items()]
    return [dict(zip(body, row, strict=True)) for row in zip(*columns, strict=True)]


def _prompt_body(prompt: Any, input_ids: Any, fields: Body) -> tuple[Body, str | None]:
    """With the argument that is a list of prompts, if one is."""
    if (prompt is None) == (input_ids is None):
        raise InvalidRequest("give either prompt or input_ids", "prompt")
    body = _given(fields | {"text": prompt, "input_ids": input_ids})
    if isinstance(body.get("text"), list):
        if not all(isinstance(text, str) for text in body["text"]):
            raise InvalidRequest("prompt must be a string or a list of them; ids go in input_ids", "prompt")
        return body, "prompt"
    return body, "input_ids" if _is_nested(body.get("input_ids")) else None


def generate(prompt: Any, sampling_params: Any, input_ids: Any, stream: bool, fields: Body) -> Requests:
    fields = fields | {"sampling_params": sampling_params, "stream": bool(stream)}
    whole, batch = _prompt_body(prompt, input_ids, fields)
    if stream and batch:
        # The route numbers the chunks of a list.
        return Requests("generate", [to_json(whole)], None, stream)
    return Requests("generate", [to_json(body) for body in _split(whole, batch)], batch, stream)


def embed(prompt: Any, input_ids: Any, fields: Body) -> Requests:
    whole, batch = _prompt_body(prompt, input_ids, fields)
    return Requests("embed", [to_json(body) for body in _split(whole, batch)], batch, stream=False)


def _chat_body(own: Body, shared: Body) -> Body:
    sampling = own.pop("sampling_params", None) or {}
    if not isinstance(sampling, dict):
        raise InvalidRequest("sampling_params must be a dict", "sampling_params")
    body = own | shared
    for given_name, value in _given(sampling).items():
        name = _CHAT_NAMES.get(given_name, given_name)
        if name in body:
            raise InvalidRequest(f"{name} is given twice, once as sampling_params.{given_name}", name)
        body[name] = value
    return body


def chat(messages: Any, sampling_params: Any, stream: bool, fields: Body) -> Requests:
    shared = _given(fields | {"stream": bool(stream)})
    own = _given({"messages": messages, "sampling_params": sampling_params})
    own |= {name: shared.pop(name) for name in ("rid", "lora_path") if name in shared}
    conversations = own.get("messages")
    batch = "messages" if conversations == [] or _is_nested(conversations) else None
    if stream and batch:
        raise InvalidRequest("only one conversation can be streamed in a call", "messages")
    bodies = [to_json(_chat_body(part, shared)) for part in _split(own, batch)]
    return Requests("chat", bodies, batch, stream)
