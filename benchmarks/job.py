"""One model in one process, which prints its figures as JSON.

It imports, then warms up, then measures. Before each of the last two it waits for a line on its standard input.
"""

import gc
import json
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec

COMPILED_PACKAGES = ("mamba_ssm", "causal_conv1d", "flash_attn")
SUITES = ("agents", "drafting", "stages", "loaded")  # each of these modules has its own `build` and `WORK`
MARK = "benchmark: "  # tells our lines from whatever the libraries print


def say(**row: object) -> None:
    print(MARK + json.dumps(row), flush=True)


def forget_tuning() -> None:
    """The packages' kernels then choose their settings again, at the timed size and with the card to themselves."""
    if autotuner := sys.modules.get("triton.runtime.autotuner"):
        for kernel in gc.get_objects():
            if issubclass(type(kernel), autotuner.Autotuner):
                kernel.cache, kernel.cache_results = {}, False


def main(who: str, name: str, works: list[str], device: str = "cuda") -> None:
    if who in ("ours", "export", *SUITES):
        sys.modules.update(dict.fromkeys(COMPILED_PACKAGES))  # type: ignore[arg-type]
    elif who != "vllm" and (
        absent := [package for package in (*COMPILED_PACKAGES, "fla") if find_spec(package) is None]
    ):
        print(f"{who} on {name} runs without {', '.join(absent)}.", file=sys.stderr)
    import torch
    import transformers

    from . import vllm_peer
    from .models import active_bytes, build, config_keys
    from .work import PROMPT, WORK, copy_bandwidth, generate, random_ids, seconds

    transformers.logging.set_verbosity_error()
    keys = config_keys(name)
    home = {"peer": "transformers", "export": "transformers_modules"}.get(who, "modeling")
    if who == "vllm":
        vllm_peer.prepare()
    elif home == "modeling":
        import modeling  # noqa: F401
    suite = import_module(f".{who}", __package__) if who in SUITES else None
    sys.stdin.readline()
    if who == "vllm":
        model, measures = vllm_peer.Peer(name, works, device), vllm_peer.WORK
    elif suite is not None:
        model, measures = suite.build(name, device), suite.WORK
    else:
        model, measures = build(name, device, home), WORK
    torch.cuda.empty_cache()  # the bf16 weights of a model that was quantised

    def attempt(work: str, warming: bool) -> dict[str, object]:
        try:
            return measures[work](model, warming)
        except Exception as error:  # one failure must not cost the other figures
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    if "first_generate" in works:
        works.remove("first_generate")
        say(work="first_generate", seconds=seconds(lambda: generate(model, random_ids(model, 1, PROMPT), 32)))
    warmed = {work: attempt(work, warming=True) for work in works}
    say(ready=True)
    sys.stdin.readline()
    if who in ("peer", "packages"):
        forget_tuning()
    about = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "transformers": transformers.__version__}
    if who == "vllm":
        about.update(vllm=model.version)
    elif suite is None:
        about.update(bandwidth=copy_bandwidth(), active_bytes=active_bytes(model, keys))
    for work in works:
        first = {key: value for key, value in warmed[work].items() if key == "first_seconds"}
        say(work=work, **(warmed[work] if "error" in warmed[work] else attempt(work, warming=False)), **first, **about)
    if who == "vllm":
        model.close()
    elif torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3].split(","))
