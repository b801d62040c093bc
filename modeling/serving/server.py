"""Runs the application on uvicorn, until a signal comes or the engine dies."""

import asyncio
import gc
import signal
import socket
import sys

import uvicorn

from .app import Server
from .service import Service

_POLL = 0.05  # seconds
_LINGER = 2  # seconds in which clients get their last error, and /health fails, before the process exits
# A thread that renders a long chat hands the GIL to the engine this soon. Python's default is 25 times as long.
_SWITCH_INTERVAL = 0.0002


def serve(
    service: Service, listener: socket.socket, api_key: str | None, max_queue_size: int, drain_seconds: int
) -> None:
    """Raises a ValueError once the engine has died."""
    server = Server(service, service.manager.engine.budget.requests + max_queue_size, api_key)
    host, port = listener.getsockname()[:2]
    ready = f"hybridlm: ready, serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"

    async def supervise() -> None:
        while not http.started:
            await asyncio.sleep(_POLL)
        print(ready, flush=True)
        while server.is_healthy and not http.should_exit:
            await asyncio.sleep(_POLL)
        await asyncio.sleep(drain_seconds if server.is_healthy else _LINGER)
        server.close()
        http.should_exit = True

    async def run() -> None:
        supervisor = asyncio.create_task(supervise())
        await http.serve([listener])
        supervisor.cancel()

    config = uvicorn.Config(server.app, log_level="warning", access_log=False, lifespan="off", timeout_keep_alive=75)
    config.timeout_graceful_shutdown = drain_seconds + _LINGER  # for a client that has stopped reading
    http = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has drained
        signal.signal(number, lambda *_: setattr(http, "should_exit", True))
    sys.setswitchinterval(_SWITCH_INTERVAL)
    gc.collect()
    gc.freeze()  # or each full collection would walk all that the imports have left, and stall every stream
    asyncio.run(run())
    if (error := service.manager.fatal_error) is not None:
        raise ValueError(f"The engine has died of {type(error).__name__}: {error}")
