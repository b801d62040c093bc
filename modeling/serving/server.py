"""Runs the application on uvicorn, until a signal comes or the engine dies."""

import asyncio
import gc
import signal
import socket
import sys

import uvicorn

from .app import Server
from .gate import Gate
from .service import Service

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL = 0.05  # seconds
_LINGER = 2  # seconds in which clients get their last error, and /health fails, before the process exits
# A thread that renders a long chat hands the GIL to the engine this soon. Python's default is 25 times as long.
_SWITCH_INTERVAL = 0.0002


def tune_interpreter() -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL)
    gc.collect()
    gc.freeze()  # or each full collection would walk all that the imports have left, and stall every stream


def serve(
    service: Service, listener: socket.socket, api_key: str | None, max_queue_size: int, drain_seconds: int
) -> None:
    """Raises a ValueError once the engine has died."""
    server = Server(service, service.manager.engine.budget.requests + max_queue_size, api_key)
    listen(server, service.name, listener, drain_seconds)
    _check_engine(service)


def follow(service: Service) -> None:
    """Runs the engine of a process that shares the model, until the first one has drained its requests and stopped."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    tune_interpreter()
    service.manager.join()
    _check_engine(service)


def _check_engine(service: Service) -> None:
    if (error := service.manager.fatal_error) is not None:
        raise ValueError(f"The engine has died of {type(error).__name__}: {error}")


def listen(server: Gate, name: str, listener: socket.socket, drain_seconds: int) -> None:
    host, port = listener.getsockname()[:2]
    ready = f"hybridlm: ready, serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"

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
    for number in _SIGNALS:  # uvicorn raises the signal again once it has drained
        signal.signal(number, lambda *_: setattr(http, "should_exit", True))
    tune_interpreter()
    asyncio.run(run())
