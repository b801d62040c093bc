"""Keeps a Ray that we start from reaching beyond this machine, which its own settings do not."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica


@contextmanager
def without_probes() -> Iterator[None]:
    """For `ray.init()`. If Ray renames one of these, it raises before anything starts.

    Ray's API server asks three clouds' metadata addresses who hosts it, even with the dashboard and usage statistics
    off, so it is not started. The constant is read when Ray is imported, and would have it listen on the address by
    which it can reach 8.8.8.8.
    """
    with mock.patch.object(Node, "start_api_server"), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor. After that, Ray Serve would open a gRPC port on every interface."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
