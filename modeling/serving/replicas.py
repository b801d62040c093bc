"""Runs the application in several replicas on Ray Serve, which restarts them and chooses one for each request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import ray
from prometheus_client import Metric
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview
from starlette.types import Message

from ..compat.ray_start import keep_replica_on_loopback
from ..runtime.batching.budget import DEFAULT_REQUESTS, DEFAULT_SHARE
from . import launch
from .app import Server
from .cluster import connected
from .server import tune_interpreter

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_HEALTH_SECONDS = 2


class Replica:
    """One engine with the whole application. The front has checked the API key."""

    def __init__(self, options: launch.Options) -> None:
        if ray.util.get_node_ip_address() in ("127.0.0.1", "::1"):
            keep_replica_on_loopback()
        self._running = ExitStack()
        service = self._running.enter_context(launch.running(*launch.load(options), options))
        self._server = Server(service, launch.UNBOUNDED, None)  # the front bounds the queue
        tune_interpreter()

    def check_health(self) -> None:
        if not self._server.is_healthy:
            raise RuntimeError("The engine has died.")

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self._server.metrics.registry.collect())

    async def answer(self, method: str, path: str, body: bytes) -> AsyncIterator[list[Message]]:
        """Yields the application's ASGI messages. To the application, a cancelled call is a client that hangs up."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
        task = asyncio.create_task(self._server.app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while (messages := [await outgoing.get()])[-1] is not None:
                messages += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
                yield [message for message in messages if message is not None]
                if messages[-1] is None:
                    break
            await task
        finally:
            incoming.put_nowait({"type": "http.disconnect"})


def batch_size(options: launch.Options) -> int:
    return options.max_requests_per_batch or DEFAULT_REQUESTS


@contextmanager
def deployed(
    options: launch.Options, name: str, replicas: int, gpus: int | None, address: str | None
) -> Iterator[DeploymentHandle]:
    """`name` is the application's in the cluster. A replica that has a full batch passes a request on to the next."""
    if address is None:
        launch.prepare(options)  # a mistake is reported before Ray starts
    with connected(address):
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        resources, options = _resources(options, replicas, gpus, address is None), _with_absolute_paths(options)
        if address is None and not resources["num_gpus"] and options.max_memory_percent is None:
            options = replace(options, max_memory_percent=DEFAULT_SHARE / replicas)
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        router = RequestRouterConfig(
            request_router_class=_ROUTER, request_router_kwargs={"num_fallback_replicas": replicas - 1}
        )
        deployment = serve.deployment(
            Replica, num_replicas=replicas, ray_actor_options=resources, request_router_config=router,
            max_ongoing_requests=batch_size(options), health_check_period_s=_HEALTH_SECONDS,
            max_constructor_retry_count=1, graceful_shutdown_wait_loop_s=0.1, logging_config=quiet,
        )  # fmt: skip
        serve.start(proxy_location="Disabled", logging_config=quiet if address is None else None)
        try:
            try:
                handle = serve.run(deployment.bind(options), name=name, route_prefix=None)
            except RuntimeError as error:
                said = "\n".join([str(error), *(deployment.message for deployment in _deployments(name))])
                raise ValueError(f"A replica could not start: {said.strip().splitlines()[-1]}") from error
            yield handle
        finally:
            serve.delete(name)
            if not ((status := serve.status()).applications or status.proxies):
                serve.shutdown()  # or the cluster's later applications would find Serve without its HTTP proxies


def running_replicas(name: str) -> int:
    return sum(deployment.replica_states.get("RUNNING", 0) for deployment in _deployments(name))


def _deployments(name: str) -> list[DeploymentStatusOverview]:
    application = serve.status().applications.get(name)
    return [] if application is None else list(application.deployments.values())


def _resources(options: launch.Options, replicas: int, gpus: int | None, is_local: bool) -> dict[str, float]:
    """Ray gives a replica as many threads as CPUs. A cluster may still grow, so only this machine's are counted."""
    present = ray.cluster_resources()
    if gpus is None:
        gpus = int(options.device != "cpu" and (options.device != "auto" or "GPU" in present))
    if is_local and replicas * gpus > present.get("GPU", 0):
        raise ValueError(
            f"{replicas} replicas need {replicas * gpus} GPUs, and this machine has {present.get('GPU', 0):.0f}. Use "
            "fewer, pass --device cpu, or name a cluster with --ray-address."
        )
    return {"num_gpus": gpus, "num_cpus": present["CPU"] // replicas if is_local else 1}


def _with_absolute_paths(options: launch.Options) -> launch.Options:
    """A replica has another working directory."""

    def absolute(name: str) -> str:
        return str(Path(name).absolute()) if Path(name).exists() else name

    return replace(
        options,
        model=absolute(options.model),
        base=options.base and absolute(options.base),
        served_model_name=options.name,
        drafter=options.drafter
        and (options.drafter if options.drafter in launch.DRAFTERS else absolute(options.drafter)),
        chat_template=options.chat_template and options.chat_template.absolute(),
        adapters=[(name, absolute(path)) for name, path in options.adapters],
    )
