"""`hybridlm serve`, `chat` and `eval`. They check what is quick to check, and start what modeling/serving has."""

import importlib.util
import os
import socket
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

_SERVE = ("fastapi", "uvicorn", "llguidance", "prometheus_client")
_RAY = ("ray", "mmh3")


def _require(extra: str, *packages: str) -> None:
    if absent := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"This command needs {', '.join(absent)}. In a clone of hybridlm, run: pip install '.[{extra}]'"
        )


def _check_folders(options: dict[str, Any]) -> None:
    for name in filter(None, (options["model"], options["base"], options["drafter"])):
        path, is_gguf = Path(name), name.endswith(".gguf")
        if (path.is_file() and not is_gguf) or (not path.exists() and (is_gguf or name.startswith((".", "/", "~")))):
            raise ValueError(f"{name} is no folder and no GGUF file. Name a checkpoint's folder, its hub id or a file.")


def _check_adapters(given: dict[str, Any], are_here: bool) -> None:
    names = [given["served_model_name"] or given["model"], *(name for name, _ in given["adapters"])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two models are named {twice[0]}. Give each --adapter a name of its own.")
    for name, source in given["adapters"] if are_here else ():
        is_path = Path(source).exists() or source.startswith((".", "/", "~"))
        if is_path and not Path(source, "adapter_config.json").is_file():
            raise ValueError(
                f"--adapter {name}={source} has no adapter_config.json. Name an adapter's folder or hub id."
            )


def _count_processes(given: dict[str, Any], replicas: int | None) -> int:
    """Returns how many processes share the model, and refuses what does not go together with them."""
    tp, ep, pp = (given[f"{axis}_size"] for axis in ("tp", "ep", "pp"))
    wanted, present = (tp or ep or 1) * (pp or 1), int(os.environ.get("WORLD_SIZE", 1))
    if tp and ep and tp != ep:
        raise ValueError(
            f"--ep-size {ep} must equal --tp-size {tp}, since the same processes do both. Or pass only one."
        )
    if wanted > 1 and (replicas or given["adapters"] or given["device"] != "auto"):
        raise ValueError(
            "--tp-size, --ep-size and --pp-size give each process one device and no adapter, so they go with none of "
            "--device, --adapter and --replicas. Leave one side out."
        )
    if wanted != present and (wanted > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        raise ValueError(
            f"--tp-size, --ep-size and --pp-size ask for {wanted} processes together, and this is one of {present}. "
            f"Change them, or run: torchrun --nproc-per-node {wanted} -m hub_upload serve ..."
        )
    return wanted


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {host}, port {port}: {error}. Pass another --host or --port.") from error


def serve(
    host: str, port: int, api_key: str | None, max_queue_size: int, drain_seconds: int,
    replicas: int | None, replica_gpus: int | None, ray_address: str | None, **given: Any,
) -> None:  # fmt: skip
    _require("serve", *_SERVE)
    if replicas:
        _require("ray", *_RAY)
    elif ray_address is not None or replica_gpus is not None:
        raise ValueError("--ray-address and --replica-gpus are for replicas. Pass --replicas too.")
    if ray_address is None:  # a cluster's machines have files of their own
        _check_folders(given)
    _check_adapters(given, ray_address is None)
    given.update({name: None for name in ("tp_size", "ep_size", "pp_size") if given[name] == 1})
    processes = _count_processes(given, replicas)
    api_key = os.environ.get("HYBRIDLM_API_KEY") if api_key is None else api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise ValueError("The API key is empty. Give --api-key or HYBRIDLM_API_KEY a value, or leave both out.")
    if processes > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(processes) and sys.platform == "linux":
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # on one machine, their traffic stays on it
            os.environ.setdefault(name, "lo")
    is_first = processes == 1 or os.environ.get("RANK") == "0"
    with _listener(host, port) if is_first else nullcontext() as listener:  # before the model loads, which takes long
        from modeling.serving import launch, server

        options = launch.Options(**given)
        if replicas and listener:
            from modeling.serving.front import Front
            from modeling.serving.replicas import batch_size, deployed, running_replicas

            name = f"hybridlm-{socket.gethostname()}-{listener.getsockname()[1]}"
            with deployed(options, name, replicas, replica_gpus, ray_address) as handle:
                capacity = replicas * batch_size(options) + max_queue_size
                front = Front(handle, partial(running_replicas, name), capacity, api_key)
                return server.listen(front, options.name, listener, drain_seconds)
        with launch.running(*launch.load(options), options) as service:
            if listener:
                server.serve(service, listener, api_key, max_queue_size, drain_seconds)
            else:
                server.follow(service)
        if processes > 1:
            import torch.distributed

            torch.distributed.destroy_process_group()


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
