"""The FastAPI application on one engine: its endpoints, and sending answers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Send

from .api.chat import read_chat_completion
from .api.completions import read_completion
from .api.fields import Fields
from .api.messages import count_tokens, read_messages
from .api.responses import read_response
from .api.tokens import detokenize, tokenize
from .api.writer import Writer
from .choice import Delta, merged
from .gate import Gate, SelfSent, hang_up_of, json_response
from .generation import Generation, shutting_down
from .limits import Json, RequestError, read_json
from .metrics import Metrics
from .service import Service

T = TypeVar("T")

GENERATING = {
    "/v1/chat/completions": read_chat_completion,
    "/v1/completions": read_completion,
    "/v1/responses": read_response,
    "/v1/messages": read_messages,
}
COUNTING = {"/v1/messages/count_tokens": count_tokens, "/tokenize": tokenize, "/detokenize": detokenize}
MODEL_PATHS = ("/v1/models", "/v1/models/{name:path}")
_THREADS = 64  # that read requests, so that a few long ones keep no other waiting
_KEEP_ALIVE = 10  # seconds. A call is sent only once it is complete, and a proxy may drop a silent stream.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Server(Gate):
    """`capacity` is how many sequences may run and wait together."""

    def __init__(self, service: Service, capacity: int, api_key: str | None) -> None:
        self.metrics, self._threads = Metrics(service.manager), ThreadPoolExecutor(_THREADS, "hybridlm-request")
        super().__init__(capacity, api_key, self.metrics.errors)
        self._service, self._generations, self._started = service, set[Generation](), int(time.time())
        for path in GENERATING:
            self._route(path, "POST", self._generate)
        for path in COUNTING:
            self._route(path, "POST", self._count)
        for path in MODEL_PATHS:
            self._route(path, "GET", self._models)
        self._route("/metrics", "GET", self._report)
        self._route("/health", "GET", self._health, is_public=True)

    @property
    def is_healthy(self) -> bool:
        return self._service.manager.fatal_error is None and self._service.manager.is_running()

    def close(self) -> None:
        self._closed = True
        for generation in self._generations:
            generation.fail(shutting_down())

    async def _health(self, request: Request) -> Response:
        if not self.is_healthy:
            raise RequestError("The engine has died. The server's log has the cause.", status=503)
        return json_response({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        if "name" in request.path_params:
            return json_response(self._describe(self._model_named(request.path_params["name"])))
        names = self._service.models
        models = list(map(self._describe, names))
        return json_response(
            {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}
        )

    def _describe(self, name: str) -> Json:
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        return {
            **{"id": name, "object": "model", "created": self._started, "owned_by": "hybridlm"},
            **{"max_model_len": self._service.context_length},
            **{"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"},  # Anthropic's fields
        }

    def _model_named(self, name: str | None) -> str:
        if name and name not in (names := self._service.models):
            message = f"`model` is {name[:200]!r}, but this server has only {', '.join(map(repr, names))}."
            raise RequestError(message, "model", 404, "model_not_found")
        return name or self._service.name

    async def _read(self, request: Request, reader: Callable[[Fields, str], T]) -> T:
        """Runs `reader`, with the model's name, on a thread of its own, since it renders, tokenises and compiles."""
        data = await self._admit(request)

        def read() -> T:
            body = Fields(read_json(data))
            return reader(body, self._model_named(body.get("model", str)))

        self._load += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(read))
        finally:
            self._load -= 1

    async def _count(self, request: Request) -> Response:
        count = COUNTING[request.scope["path"]]
        return await self._read(request, lambda body, _: json_response(count(body, self._service)))

    async def _generate(self, request: Request) -> Response:
        def begin(body: Fields, model: str) -> tuple[Writer, Generation]:
            service = self._service.named(model)
            writer = GENERATING[request.scope["path"]](body, service)
            return writer, Generation(service.manager, writer.choices, service.adapters.get(model))

        start = time.monotonic()
        writer, generation = await self._read(request, begin)
        deltas = self._follow(request, writer, generation, start)
        if writer.settings.stream:
            return SelfSent(partial(_send_events, self._events(writer, deltas)))
        answers = [Delta(choice, [], []) for choice in writer.choices]
        async for some in deltas:
            for choice, parts, scores in some:
                answers[choice.index].parts.extend(parts)
                answers[choice.index].scores.extend(scores)

        def write() -> Response:
            return json_response(writer.whole([answer._replace(parts=merged(answer.parts)) for answer in answers]))

        return write() if writer.settings.logprobs is None else await asyncio.wrap_future(self._threads.submit(write))

    async def _follow(
        self, request: Request, writer: Writer, generation: Generation, start: float
    ) -> AsyncIterator[list[Delta]]:
        """Yields the generation's deltas, and cancels it as soon as the client hangs up."""

        async def watch() -> None:
            generation.fail(await hang_up_of(request))

        watcher, is_first = asyncio.create_task(watch()), True
        self._load += len(writer.choices)
        self._generations.add(generation)
        try:
            if self._closed:
                raise shutting_down()
            async for deltas in generation:
                if is_first:
                    self.metrics.first_token.observe(time.monotonic() - start)
                    is_first = False
                yield deltas
        finally:
            watcher.cancel()
            generation.close()
            self._load -= len(writer.choices)
            self._generations.remove(generation)
            self.metrics.record(writer, time.monotonic() - start)

    async def _events(self, writer: Writer, deltas: AsyncIterator[list[Delta]]) -> AsyncIterator[bytes]:
        sent = time.monotonic()
        try:
            async for some in deltas:
                if (chunk := b"".join(map(writer.events, some))) or time.monotonic() - sent > _KEEP_ALIVE:
                    yield chunk or b": keep-alive\n\n"
                    sent = time.monotonic()
            yield writer.last_events()
        except RequestError as error:
            self.metrics.errors.labels(error.status).inc()
            yield writer.error_events(error)


async def _send_events(chunks: AsyncIterator[bytes], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
