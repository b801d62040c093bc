"""`hybridlm chat`: a chat in the terminal. The engine's prefix cache keeps the earlier turns."""

import asyncio
import re
import sys
from contextlib import suppress

from .choice import Choice
from .generation import Generation
from .limits import RequestError
from .request import Chat, Message, Settings
from .service import Service

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not command the terminal


def chat(service: Service, system: str | None, max_tokens: int | None, temperature: float | None) -> None:
    if not service.prompts.template:
        raise ValueError(f"{service.name} has no chat template. Pass one with --chat-template.")
    settings = Settings({} if temperature is None else {"temperature": temperature}, max_tokens)
    service.manager.validate([0], max_tokens or 1, **settings.sampling)
    start: list[Message] = [{"role": "system", "content": system}] if system else []
    messages = start
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() its history and editing)
        _note("Ctrl-C stops an answer, /reset begins anew, and Ctrl-D or /exit ends the chat.")
    while (line := _ask()) not in (None, "/exit"):
        if line == "/reset":
            messages = start
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(service, service.chat(Chat(asked), settings)[0])]
            except RequestError as error:
                if service.manager.fatal_error is not None:
                    raise
                _note(f"hybridlm: {error}")


def _ask() -> str | None:
    try:
        return input("> " * sys.stdin.isatty()).encode(errors="replace").decode().strip()
    except EOFError:
        return None


def _answer(service: Service, choice: Choice) -> Message:
    """Where the output is no terminal, it gets only the answer, and the reasoning goes to the standard error."""
    texts, generation = {"reasoning": "", "content": ""}, Generation(service.manager, [choice])

    async def stream() -> None:
        async for deltas in generation:
            for kind, text, *_ in (part for delta in deltas for part in delta.parts):
                if kind == "reasoning":
                    _note(_CONTROLS.sub("", text), end="")
                else:
                    if texts["reasoning"] and not texts["content"]:
                        _note("\n")
                    print(_CONTROLS.sub("", text), end="", flush=True)
                texts[kind] += text

    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(stream())
    finally:
        generation.close()
    print(flush=True)
    ending = {None: ", stopped", "length": ", cut off at the length limit"}.get(choice.finish_reason, "")
    _note(f"[{len(choice.prompt)} tokens in, {choice.cached_tokens} of them cached; {choice.tokens} out{ending}]")
    reasoning = {"reasoning_content": texts["reasoning"]} if texts["reasoning"] else {}
    return {"role": "assistant", "content": texts["content"], **reasoning}


def _note(text: str, end: str = "\n") -> None:
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)
