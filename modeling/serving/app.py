"""The FastAPI application: routes, the API key, admission, and sending answers."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .api.chat import read_chat_completion
from .api.completions import read_completion
from .api.fields import Fields
from .api.messages import anthropic_error, count_tokens, read_messages
from .api.responses import read_response
from .api.tokens import detokenize, tokenize
from .api.writer import Writer, openai_error
from .choice import Delta, merged
from .generation import Generation, shutting_down
from .limits import MAX_BODY_BYTES, Json, RequestError, read_json
from .metrics import Metrics
from .service import Service

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]

_GENERATING = {
    "/v1/chat/completions": read_chat_completion,
    "/v1/completions": read_completion,
    "/v1/responses": read_response,
    "/v1/messages": read_messages,
}
_COUNTING = {"/v1/messages/count_tokens": count_tokens, "/tokenize": tokenize, "/detokenize": detokenize}
_THREADS = 64  # that read requests, so that a few long ones keep no other waiting
_KEEP_ALIVE = 10  # seconds. A call is sent only once it is complete, and a proxy may drop a silent stream.
_HUNG_UP = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _json(payload: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(payload), status, headers, "application/json")


class Server:
    """`capacity` is how many sequences may run and wait together. All methods belong to the event loop."""

    def __init__(self, service: Service, capacity: int, api_key: str | None) -> None:
        self._service, self._capacity, self._api_key = service, capacity, api_key
        self._metrics, self._threads = Metrics(service.manager), ThreadPoolExecutor(_THREADS, "hybridlm-request")
        self._load, self._generations, self._closed, self._started = 0, set[Generation](), False, int(time.time())
        self.app = FastAPI(openapi_url=None, exception_handlers={HTTPException: self._no_route, Exception: self._fault})
        for path in _GENERATING:
            self._route(path, "POST", self._generate)
        for path in _COUNTING:
            self._route(path, "POST", self._count)
        self._route("/v1/models", "GET", self._models)
        self._route("/v1/models/{name:path}", "GET", self._models)
        self._route("/metrics", "GET", self._report)
        self._route("/health", "GET", self._health, is_public=True)

    @property
    def is_healthy(self) -> bool:
        return self._service.manager.fatal_error is None and self._service.manager.is_running()

    def close(self) -> None:
        """Ends the open requests with an error, and takes no more."""
        self._closed = True
        for generation in self._generations:
            generation.fail(shutting_down())

    def _route(self, path: str, method: str, endpoint: Endpoint, is_public: bool = False) -> None:
        async def guarded(request: Request) -> Response:
            try:
                if not is_public:
                    self._check_key(request)
                return await endpoint(request)
            except RequestError as error:
                return self._refusal(request, error)
            except ClientDisconnect:
                return Response(status_code=_HUNG_UP)

        self.app.add_route(path, guarded, [method])

    def _check_key(self, request: Request) -> None:
        if self._api_key is not None:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            given = [request.headers.get("x-api-key", ""), bearer * (scheme.lower() == "bearer")]
            if not any(hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in given):
                message = "The API key is missing or wrong. Send it as a bearer token, or as `x-api-key`."
                raise RequestError(message, status=401, code="invalid_api_key")

    def _refusal(self, request: Request, error: RequestError) -> Response:
        self._metrics.errors.labels(error.status).inc()
        shape = anthropic_error if request.scope["path"].startswith("/v1/messages") else openai_error
        return _json(shape(error), error.status, {"retry-after": "1"} if error.status == 429 else None)

    async def _no_route(self, request: Request, error: HTTPException) -> Response:
        message = f"This server has no {request.method} {request.scope['path'][:200]}."
        return self._refusal(request, RequestError(message, status=error.status_code))

    async def _fault(self, request: Request, error: Exception) -> Response:
        return self._refusal(request, RequestError("The server has failed. Its log has the cause.", status=500))

    async def _health(self, request: Request) -> Response:
        if not self.is_healthy:
            raise RequestError("The engine has died. The server's log has the cause.", status=503)
        return _json({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        name, length = self._service.name, self._service.context_length
        model = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "hybridlm",
            "max_model_len": length,
        }
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        model.update(type="model", display_name=name, created_at=date, lifecycle="active")  # Anthropic's fields
        if "name" not in request.path_params:
            return _json({"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name})
        self._check_model(request.path_params["name"])
        return _json(model)

    def _check_model(self, name: str | None) -> None:
        if name and name != self._service.name:
            message = f"`model` is {name[:200]!r}, but this server has only {self._service.name!r}."
            raise RequestError(message, "model", 404, "model_not_found")

    async def _read(self, request: Request, reader: Callable[[Fields], T]) -> T:
        """Runs `reader` on a thread of its own, since it renders, tokenises and compiles."""
        data, size = bytearray(), 0
        async for chunk in request.stream():  # a client that is still sending could not read the refusal
            data += chunk if (size := size + len(chunk)) <= MAX_BODY_BYTES else b""
            if size > 8 * MAX_BODY_BYTES:
                break
        if size > MAX_BODY_BYTES:
            raise RequestError(f"The body has more than {MAX_BODY_BYTES >> 20} MiB. Send less at once.", status=413)
        if self._closed or not self.is_healthy:
            raise shutting_down()
        if self._load >= self._capacity:
            message = "The queue is full. Send the request again later, or raise --max-queue-size."
            raise RequestError(message, status=429, code="rate_limit_exceeded")

        def read() -> T:
            body = Fields(read_json(bytes(data)))
            self._check_model(body.get("model", str))
            return reader(body)

        self._load += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(read))
        finally:
            self._load -= 1

    async def _count(self, request: Request) -> Response:
        return await self._read(request, lambda body: _json(_COUNTING[request.scope["path"]](body, self._service)))

    async def _generate(self, request: Request) -> Response:
        def begin(body: Fields) -> tuple[Writer, Generation]:
            writer = _GENERATING[request.scope["path"]](body, self._service)
            return writer, Generation(self._service.manager, writer.choices)

        start = time.monotonic()
        writer, generation = await self._read(request, begin)
        deltas = self._follow(request, writer, generation, start)
        if writer.settings.stream:
            return _EventStream(self._events(writer, deltas))
        answers = [Delta(choice, [], []) for choice in writer.choices]
        async for some in deltas:
            for choice, parts, scores in some:
                answers[choice.index].parts.extend(parts)
                answers[choice.index].scores.extend(scores)

        def write() -> Response:
            return _json(writer.whole([answer._replace(parts=merged(answer.parts)) for answer in answers]))

        return write() if writer.settings.logprobs is None else await asyncio.wrap_future(self._threads.submit(write))

    async def _follow(
        self, request: Request, writer: Writer, generation: Generation, start: float
    ) -> AsyncIterator[list[Delta]]:
        """Yields the generation's deltas, and cancels it as soon as the client hangs up."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            generation.fail(RequestError("The client has hung up.", status=_HUNG_UP))

        watcher, is_first = asyncio.create_task(watch()), True
        self._load += len(writer.choices)
        self._generations.add(generation)
        try:
            if self._closed:
                raise shutting_down()
            async for deltas in generation:
                if is_first:
                    self._metrics.first_token.observe(time.monotonic() - start)
                    is_first = False
                yield deltas
        finally:
            watcher.cancel()
            generation.close()
            self._load -= len(writer.choices)
            self._generations.remove(generation)
            self._metrics.record(writer, time.monotonic() - start)

    async def _events(self, writer: Writer, deltas: AsyncIterator[list[Delta]]) -> AsyncIterator[bytes]:
        sent = time.monotonic()
        try:
            async for some in deltas:
                if (chunk := b"".join(map(writer.events, some))) or time.monotonic() - sent > _KEEP_ALIVE:
                    yield chunk or b": keep-alive\n\n"
                    sent = time.monotonic()
            yield writer.last_events()
        except RequestError as error:
            self._metrics.errors.labels(error.status).inc()
            yield writer.error_events(error)


class _EventStream(Response):
    """Starlette's StreamingResponse may cancel its iterator before it begins, which would leave a request running."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        super().__init__()
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
