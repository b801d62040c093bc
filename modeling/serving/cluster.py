"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from ..compat.ray_start import without_probes

# Ray's own processes read these. Despite its name, the second also keeps a Ray on Linux on the loopback address.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """Without an address it starts a Ray of its own: on loopback, behind a token, with no dashboard or statistics."""
    if address is not None:
        try:
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
        except ConnectionError as error:
            raise ValueError(f"No Ray cluster answers at {address}: {error}") from None
    else:
        os.environ.update(_LOCAL)
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with without_probes():
            ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
    try:
        yield
    finally:
        ray.shutdown()
