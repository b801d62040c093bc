"""`hybridlm serve`, `chat` and `eval`. They check what is quick to check, and start what modeling/serving has."""

import importlib.util
import os
import socket
import sys
from pathlib import Path
from typing import Any

_SERVE = ("fastapi", "uvicorn", "llguidance", "prometheus_client")


def _require(extra: str, *packages: str) -> None:
    if absent := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"This command needs {', '.join(absent)}. In a clone of hybridlm, run: pip install '.[{extra}]'"
        )


def _check_folders(options: dict[str, Any]) -> None:
    for name in filter(None, (options["model"], options["drafter"])):
        path, is_gguf = Path(name), name.endswith(".gguf")
        if (path.is_file() and not is_gguf) or (not path.exists() and (is_gguf or name.startswith((".", "/", "~")))):
            raise ValueError(f"{name} is no folder and no GGUF file. Name a checkpoint's folder, its hub id or a file.")


def serve(host: str, port: int, api_key: str | None, max_queue_size: int, drain_seconds: int, **given: Any) -> None:
    _require("serve", *_SERVE)
    _check_folders(given)
    api_key = os.environ.get("HYBRIDLM_API_KEY") if api_key is None else api_key
    if api_key is not None and not api_key.strip():
        raise ValueError("The API key is empty. Give --api-key or HYBRIDLM_API_KEY a value, or leave both out.")
    try:  # before the model loads, which can take minutes
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {host}, port {port}: {error}. Pass another --host or --port.") from error
    with listener:
        from modeling.serving import launch, server

        options = launch.Options(**given)
        with launch.running(*launch.load(options), options) as service:
            server.serve(service, listener, api_key and api_key.strip(), max_queue_size, drain_seconds)


def chat(system: str | None, max_tokens: int | None, temperature: float | None, **given: Any) -> None:
    _require("serve", *_SERVE)
    _check_folders(given)
    from modeling.serving import launch, terminal

    options = launch.Options(**given, max_requests_per_batch=1)
    with launch.running(*launch.load(options), options) as service:
        terminal.chat(service, system, max_tokens, temperature)


def evaluate(arguments: list[str]) -> None:
    """lm-eval has no plug-ins, so this registers our model and then runs lm-eval's own command line."""
    _require("eval", "lm_eval")
    from lm_eval.__main__ import cli_evaluate

    import modeling.serving.evaluation  # noqa: F401

    sys.argv = ["hybridlm eval", *arguments]
    cli_evaluate()
