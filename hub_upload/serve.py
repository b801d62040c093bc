"""`hybridlm serve`: transformers' OpenAI-compatible server, with our classes and continuous batching."""

import importlib.util
import socket
from pathlib import Path

import transformers
from packaging.version import Version

_OLDEST = "5.27.1"  # the oldest transformers whose server has the private names that we use
_NEEDED = ("fastapi", "uvicorn", "openai", "pydantic", "rich")


def serve(model: str, host: str, port: int, device: str, dtype: str, drafter: str | None = None) -> None:
    absent = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if Version(transformers.__version__) < Version(_OLDEST):
        absent.append(f"transformers {_OLDEST} or later")
    if absent:
        raise ValueError(f"serve needs {', '.join(absent)}. In a clone of hybridlm, run: pip install '.[serve]'")
    from .server import Server

    for name in filter(None, (model, drafter)):
        if Path(name).is_file() or (not Path(name).exists() and name.startswith((".", "/", "~"))):
            raise ValueError(f"{name} is no folder. Name a checkpoint's folder or its hub id.")
    try:  # before the model loads, which can take minutes
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {host}, port {port}: {error}. Pass another --host or --port.") from error
    with listener:
        try:
            Server(listener, model, device, dtype, drafter)
        except RuntimeError as error:  # the model's process has logged its cause
            raise ValueError(str(error)) from error
