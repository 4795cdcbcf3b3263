import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar, overload

from . import _requests
from ._answers import Answer
from ._session import Session

Prompts = str | Sequence[str] | None
# Lists of ids or of such lists, or arrays or tensors.
TokenIds = Iterable[Any] | None
Sampling = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Conversation = Sequence[Mapping[str, Any]]
Stream = Generator[Answer, None, None]
AsyncStream = AsyncGenerator[Answer, None]
Self = TypeVar("Self", bound="Engine")


class Engine:
    """A loaded model. Any thread or event loop may call it, and open requests are batched together.

    Its calls take the fields of the server's routes and give their answers. A bad request raises
    InvalidRequest, and any other failure Error. A call that ends early, as by Ctrl-C, by a cancelled task or
    by closing its stream, aborts its requests.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Downloads and loads a model, given as a Hugging Face repository or a folder.

        `flags` are those of `katydid serve` with underscores, such as tp_size=2 or disable_radix_cache=True.
        """
        self._session = Session({"model_path": model_path, **flags})
        # The session sees to the interpreter's exit.
        weakref.finalize(self, self._session.close).atexit = False

    @overload
    def generate(
        self,
        prompt: Prompts = None,
        sampling_params: Sampling = None,
        input_ids: TokenIds = None,
        *,
        stream: Literal[True],
        **fields: Any,
    ) -> Stream: ...
    @overload
    def generate(
        self,
        prompt: list[str],
        sampling_params: Sampling = None,
        *,
        stream: Literal[False] = False,
        progress: bool = True,
        **fields: Any,
    ) -> list[Answer]: ...
    @overload
    def generate(
        self,
        prompt: Prompts = None,
        sampling_params: Sampling = None,
        input_ids: TokenIds = None,
        *,
        stream: bool = False,
        progress: bool = True,
        **fields: Any,
    ) -> Any: ...
    def generate(
        self,
        prompt: Prompts = None,
        sampling_params: Sampling = None,
        input_ids: TokenIds = None,
        *,
        stream: bool = False,
        progress: bool = True,
        **fields: Any,
    ) -> Any:
        """Continues a prompt, or each of a list, as /generate does.

        An answer has "text", "output_ids" and "meta_info". A list of prompts, or n above 1, gives a list of
        answers. Each chunk of a stream is the answer so far. `fields` are the route's others, such as
        return_logprob, logprob_start_len, top_logprobs_num and rid.
        """
        return self._run(_requests.generate(prompt, sampling_params, input_ids, stream, fields), progress)

    @overload
    async def async_generate(
        self,
        prompt: Prompts = None,
        sampling_params: Sampling = None,
        input_ids: TokenIds = None,
        *,
        stream: Literal[True],
        **fields: Any,
    ) -> AsyncStream: ...
    @overload
    async def async_generate(
        self,
        prompt: list[str],
        sampling_params: Sampling = None,
        *,
        stream: Literal[False] = False,
        **fields: Any,
    ) -> list[Answer]: ...
    @overload
    async def async_generate(
        self,
        prompt: Prompts = None,
        sampling_params: Sampling = None,
        input_ids: TokenIds = None,
        *,
        stream: bool = False,
        **fields: Any,
    ) -> Any: ...
    async def async_generate(
        self,
        prompt: Prompts = None,
        sampling_params: Sampling = None,
        input_ids: TokenIds = None,
        *,
        stream: bool = False,
        **fields: Any,
    ) -> Any:
        """As generate. With `stream`, awaiting it gives an asynchronous generator."""
        return await self._async_run(_requests.generate(prompt, sampling_params, input_ids, stream, fields))

    @overload
    def chat(
        self,
        messages: Conversation,
        sampling_params: Sampling = None,
        *,
        stream: Literal[True],
        **fields: Any,
    ) -> Stream: ...
    @overload
    def chat(
        self,
        messages: Conversation,
        sampling_params: Sampling = None,
        *,
        stream: Literal[False] = False,
        **fields: Any,
    ) -> Answer: ...
    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        progress: bool = True,
        **fields: Any,
    ) -> list[Answer]: ...
    @overload
    def chat(
        self, messages: Conversation, sampling_params: Sampling = None, *, stream: bool, **fields: Any
    ) -> Answer | Stream: ...
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        stream: bool = False,
        progress: bool = True,
        **fields: Any,
    ) -> Any:
        """Replies to a conversation, or to each of a list, as /v1/chat/completions does.

        An answer is OpenAI's chat completion as a dict, and a stream gives its chunks. `sampling_params` is
        as for generate, and `fields` are the route's others, such as tools and chat_template_kwargs.
        """
        return self._run(_requests.chat(messages, sampling_params, stream, fields), progress)

    @overload
    async def async_chat(
        self,
        messages: Conversation,
        sampling_params: Sampling = None,
        *,
        stream: Literal[True],
        **fields: Any,
    ) -> AsyncStream: ...
    @overload
    async def async_chat(
        self,
        messages: Conversation,
        sampling_params: Sampling = None,
        *,
        stream: Literal[False] = False,
        **fields: Any,
    ) -> Answer: ...
    @overload
    async def async_chat(
        self, messages: Sequence[Conversation], sampling_params: Sampling = None, **fields: Any
    ) -> list[Answer]: ...
    @overload
    async def async_chat(
        self, messages: Conversation, sampling_params: Sampling = None, *, stream: bool, **fields: Any
    ) -> Answer | AsyncStream: ...
    async def async_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        stream: bool = False,
        **fields: Any,
    ) -> Any:
        """As chat. With `stream`, awaiting it gives an asynchronous generator."""
        return await self._async_run(_requests.chat(messages, sampling_params, stream, fields))

    @overload
    def embed(self, prompt: str, **fields: Any) -> Answer: ...
    @overload
    def embed(self, prompt: list[str], *, progress: bool = True, **fields: Any) -> list[Answer]: ...
    @overload
    def embed(
        self, prompt: Prompts = None, *, input_ids: TokenIds = None, progress: bool = True, **fields: Any
    ) -> Any: ...
    def embed(
        self, prompt: Prompts = None, *, input_ids: TokenIds = None, progress: bool = True, **fields: Any
    ) -> Any:
        """Embeds a text, or each of a list, as /encode does.

        An answer has "embedding" and "meta_info". `fields` are the route's others, such as dimensions.
        """
        return self._run(_requests.embed(prompt, input_ids, fields), progress)

    @overload
    async def async_embed(self, prompt: str, **fields: Any) -> Answer: ...
    @overload
    async def async_embed(self, prompt: list[str], **fields: Any) -> list[Answer]: ...
    @overload
    async def async_embed(
        self, prompt: Prompts = None, *, input_ids: TokenIds = None, **fields: Any
    ) -> Any: ...
    async def async_embed(self, prompt: Prompts = None, *, input_ids: TokenIds = None, **fields: Any) -> Any:
        """As embed."""
        return await self._async_run(_requests.embed(prompt, input_ids, fields))

    # SGLang's names.
    encode = embed
    async_encode = async_embed

    def shutdown(self) -> None:
        """Ends the open calls with an Error, and returns once the model's memory is free.

        It also happens at the end of a `with` block, when the engine is collected, and as Python exits.
        """
        self._session.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Engine cannot be pickled or copied; make one in each process")

    def _run(self, requests: _requests.Requests, progress: bool) -> Any:
        if requests.stream:
            return self._session.stream(requests, self)
        return self._session.answer(requests, progress)

    async def _async_run(self, requests: _requests.Requests) -> Any:
        if requests.stream:
            return self._session.async_stream(requests, self)
        return await self._session.async_answer(requests)
