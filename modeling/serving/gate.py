"""What a server does before it reads a request: routes, the API key, the body's size, admission and refusals."""

import hmac
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import Counter
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .api.messages import anthropic_error
from .api.writer import openai_error
from .generation import shutting_down
from .limits import MAX_BODY_BYTES, Json, RequestError

Endpoint = Callable[[Request], Awaitable[Response]]
HUNG_UP = 499


def json_response(payload: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(payload), status, headers, "application/json")


async def hang_up_of(request: Request) -> RequestError:
    """Returns once the client has hung up. The body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    return RequestError("The client has hung up.", status=HUNG_UP)


class SelfSent(Response):
    """A response that `sender` sends.

    Starlette's StreamingResponse may cancel its iterator before it begins, which would leave a request running.
    """

    def __init__(self, sender: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._sender = sender

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._sender(send)


class Gate(ABC):
    """`capacity` is the most `_load` that it admits. All methods belong to the event loop."""

    def __init__(self, capacity: int, api_key: str | None, errors: Counter) -> None:
        self._capacity, self._api_key, self._errors, self._load, self._closed = capacity, api_key, errors, 0, False
        self.app = FastAPI(openapi_url=None, exception_handlers={HTTPException: self._no_route, Exception: self._fault})

    @property
    @abstractmethod
    def is_healthy(self) -> bool:
        """Once it is not, the process is to end."""

    @abstractmethod
    def close(self) -> None:
        """Ends the open requests with an error, and takes no more."""

    def _route(self, path: str, method: str, endpoint: Endpoint, is_public: bool = False) -> None:
        async def guarded(request: Request) -> Response:
            try:
                if not is_public:
                    self._check_key(request)
                return await endpoint(request)
            except RequestError as error:
                return self._refusal(request, error)
            except ClientDisconnect:
                return Response(status_code=HUNG_UP)

        self.app.add_route(path, guarded, [method])

    def _check_key(self, request: Request) -> None:
        if self._api_key is not None:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            given = [request.headers.get("x-api-key", ""), bearer * (scheme.lower() == "bearer")]
            if not any(hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in given):
                message = "The API key is missing or wrong. Send it as a bearer token, or as `x-api-key`."
                raise RequestError(message, status=401, code="invalid_api_key")

    async def _admit(self, request: Request) -> bytes:
        """Returns the body of a request for which there is room."""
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
        return bytes(data)

    def _refusal(self, request: Request, error: RequestError) -> Response:
        self._errors.labels(error.status).inc()
        shape = anthropic_error if request.scope["path"].startswith("/v1/messages") else openai_error
        return json_response(shape(error), error.status, {"retry-after": "1"} if error.status == 429 else None)

    async def _no_route(self, request: Request, error: HTTPException) -> Response:
        message = f"This server has no {request.method} {request.scope['path'][:200]}."
        return self._refusal(request, RequestError(message, status=error.status_code))

    async def _fault(self, request: Request, error: Exception) -> Response:
        return self._refusal(request, RequestError("The server has failed. Its log has the cause.", status=500))
