"""The one address before the replicas. It checks the key, and names each request's conversation to Ray's router."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from pydantic_core import to_json
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Send

from .api.messages import anthropic_error
from .api.writer import data, event, openai_error
from .app import COUNTING, GENERATING, MODEL_PATHS
from .gate import Gate, SelfSent, hang_up_of, json_response
from .generation import shutting_down
from .limits import Json, RequestError, read_json
from .metrics import error_counter

_PROMPT_START = 1024  # characters or tokens. A prompt that is shorter costs little to read again.
_METRICS_SECONDS = 5


def conversation_of(body: bytes) -> str | None:
    """Returns a digest of what all turns of a conversation share: up to its first message from the user."""
    try:
        fields = read_json(body)
    except RequestError:  # the replica refuses it
        return None
    if not isinstance(fields, dict):
        return None
    turns, prompt = fields.get("messages") or fields.get("input"), fields.get("prompt")
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    start = [fields.get("model"), _text(fields.get("system") or fields.get("instructions"))]
    for turn in turns if isinstance(turns, list) else ():
        start.append(_text(turn.get("content")) if isinstance(turn, dict) else None)
        if isinstance(turn, dict) and turn.get("role") == "user":
            break
    start.append(prompt[:_PROMPT_START] if isinstance(prompt, str | list) else None)
    return hashlib.sha256(to_json(fields.get("prompt_cache_key") or start)).hexdigest()


def _text(content: Json) -> str:
    """Clients move labels such as `cache_control` between turns, and spell one text as a string or as parts."""
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(text for part in parts if isinstance(part, dict) and isinstance(text := part.get("text"), str))


class Front(Gate):
    """`capacity` is how many requests may run and wait together. `running` counts the replicas, and may block."""

    is_healthy = True  # Ray replaces a replica that has died

    def __init__(
        self, replicas: DeploymentHandle, running: Callable[[], int], capacity: int, api_key: str | None
    ) -> None:
        self._registry = CollectorRegistry()
        super().__init__(capacity, api_key, error_counter(self._registry))
        self._replicas, self._running, self._closing = replicas, running, asyncio.Event()
        self._answers = replicas.options(method_name="answer", stream=True)
        for path in (*GENERATING, *COUNTING):
            self._route(path, "POST", self._forward)
        for path in MODEL_PATHS:
            self._route(path, "GET", self._forward)
        self._route("/metrics", "GET", self._report)
        self._route("/health", "GET", self._health, is_public=True)

    def close(self) -> None:
        self._closed = True
        self._closing.set()

    async def _health(self, request: Request) -> Response:
        if not (count := await asyncio.to_thread(self._running)):
            raise RequestError("No replica is running. The server's log has the cause.", status=503)
        return json_response({"status": "ok", "replicas": count})

    async def _report(self, request: Request) -> Response:
        """Each sample gets the label `replica`."""
        answers: list[Json] = []
        with suppress(TimeoutError, asyncio.TimeoutError, RayServeException):
            asked = self._replicas.broadcast("metrics")
            answers = await asked.results_async(timeout_s=_METRICS_SECONDS, return_exceptions=True)
        merged = _Families()
        for replica, families in [("front", self._registry.collect()), *(a for a in answers if isinstance(a, tuple))]:
            for family in families:
                own = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                own.samples += [s._replace(labels={**s.labels, "replica": replica}) for s in family.samples]
        return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)

    async def _forward(self, request: Request) -> Response:
        body = await self._admit(request)
        self._load += 1
        return SelfSent(partial(self._relay, request, body))

    async def _relay(self, request: Request, body: bytes, send: Send) -> None:
        """Passes the answer on until it ends, the client hangs up, the replica dies or the server closes."""
        path, begun, ended = request.scope["path"], False, False

        async def answer() -> RequestError | None:
            nonlocal begun, ended
            session = await asyncio.to_thread(conversation_of, body) if path in GENERATING else None
            handle = self._answers if session is None else self._answers.options(session_id=session)
            call = handle.remote(request.method, path, body)
            try:
                async for messages in call:  # type: ignore[union-attr]
                    for message in messages:
                        begun, ended = True, message["type"] == "http.response.body" and not message.get("more_body")
                        await send(message)
            except (RayError, RayServeException):
                return RequestError("The replica that had this request has died. Send it again.", status=503)
            finally:
                if not ended:
                    call.cancel()
            return None

        async def closing() -> RequestError:
            await self._closing.wait()
            return shutting_down()

        tasks = [asyncio.create_task(ending) for ending in (answer(), hang_up_of(request), closing())]
        try:
            error = (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
        finally:
            self._load -= 1
            for task in tasks:
                task.cancel()
        if error is not None and not begun:
            await self._refusal(request, error)(request.scope, request.receive, send)
        elif error is not None and not ended:
            self._errors.labels(error.status).inc()
            await send({"type": "http.response.body", "body": _error_event(path, error)})


def _error_event(path: str, error: RequestError) -> bytes:
    if path == "/v1/messages":
        return event("error", error=anthropic_error(error)["error"])
    if path == "/v1/responses":
        return event("error", code="server_error", message=str(error), param=None, **openai_error(error))
    return data(openai_error(error))


class _Families(dict[str, Metric]):
    def collect(self) -> list[Metric]:
        return list(self.values())
