"""Inference on a CPU beside llama.cpp: `python -m benchmarks.llama_cpp CLONE SCRATCH [MODEL[/FORMAT] ...]`.

CLONE is llama.cpp's source, with llama-bench and llama-quantize built in CLONE/build. The models' files are made in
SCRATCH, and take 30 GB. The two sides of a ratio take turns, and the ratio is the median over the turns.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, logging

from hub_upload.quantize import quantize
from modeling.ops.simd.bytes import path as instructions
from modeling.ops.simd.compiler import target

from .cpu_job import PREFILLED, load, prompts
from .figures import Row, provenance
from .models import config_keys

VOCABULARY, DECODED, AT_ONCE, _PROMPT = 16384, 32, 8, 8
# Each is a published shape with the number of layers that are kept, and other changes.
MODELS: dict[str, tuple[str, dict[str, object]]] = {
    "Nemotron-3-Nano-4B:13": ("Nemotron-3-Nano-4B:13", {"norm_eps": 1e-5}),
    "Jamba-Reasoning-3B:8": ("Jamba-Reasoning-3B:8", {}),
    "Nemotron-3-Nano-30B-A3B:ME*": ("Nemotron-3-Nano-30B-A3B:3", {"hybrid_override_pattern": "ME*"}),
    "Phi-4-mini-flash:8": ("Phi-4-mini-flash:8", {}),
    "Kimi-Linear-48B-A3B:4": ("Kimi-Linear-48B-A3B:4", {"num_experts": 32}),
}
GGUF_TYPES, OWN_FORMATS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M"), ("bf16", "fp8", "nvfp4")
# The files get no tokenizer, which neither side's benchmark reads. Our config classes read the checkpoint as it is.
_CONVERT = (
    "import runpy, sys, modeling; sys.path[:0] = [{clone!r}, {clone!r} + '/gguf-py']; sys.modules.pop('gguf', 0);"
    "import conversion.jamba as a, conversion.nemotron as b;"
    "a.JambaModel.set_vocab = b.NemotronHModel.set_vocab = "
    "lambda self: (self._set_vocab_none(), self.gguf_writer.add_vocab_size({vocabulary}));"
    "runpy.run_path({clone!r} + '/convert_hf_to_gguf.py', run_name='__main__')"
)


def _output(*command: object, **environment: str) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env={**os.environ, **environment})
    if done.returncode:
        raise SystemExit(f"{command[0]} has failed:\n{done.stderr[-3000:]}")
    return done.stdout


def prepared(model: str, form: str, clone: Path, scratch: Path) -> Path:
    """Returns the model's file or folder in this format, which is made once."""
    folder = scratch / model.replace(":", "-").replace("*", "A")
    path = folder / (f"{form}.gguf" if form in GGUF_TYPES else f"{form}-checkpoint")
    if path.exists():
        return path
    source = None if form == "bf16" else prepared(model, "BF16" if form[0] == "Q" else "bf16", clone, scratch)
    if source is None:
        shape, changes = MODELS[model]
        keys = {**config_keys(shape), **changes, "vocab_size": VOCABULARY, "pad_token_id": 0}
        torch.manual_seed(0)
        config = AutoConfig.for_model(**{**keys, "bos_token_id": 1, "eos_token_id": 2})
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    elif form in OWN_FORMATS:
        quantize(source, path, form)
    elif form == "BF16":
        script = _CONVERT.format(clone=str(clone), vocabulary=VOCABULARY)
        _output(sys.executable, "-c", script, source, "--outtype", "bf16", "--outfile", path)
    else:
        _output(clone / "build/bin/llama-quantize", source, path, form)
    return path


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def decode(model: PreTrainedModel, rows: int = 1) -> float:
    """From the first token to the last, so that the host's loop counts, but not the prompt."""
    if rows > 1:
        outputs = model.generate_batch(
            prompts(model, rows, _PROMPT).tolist(), max_new_tokens=DECODED + 1, record_timestamps=True,
            progress_bar=False,
        ).values()  # fmt: skip
        return rows * DECODED / max(output.timestamps[-1] - output.timestamps[0] for output in outputs)
    few, many = (
        _seconds(partial(model.generate, prompts(model, 1, _PROMPT), max_new_tokens=1 + new)) for new in (0, DECODED)
    )
    return DECODED / (many - few)


def prefill(model: PreTrainedModel) -> float:
    return PREFILLED / _seconds(partial(model.generate, prompts(model, 1, PREFILLED), max_new_tokens=1))


def theirs(path: Path, clone: Path, prompt: int, new: int) -> float:
    options = ("-t", torch.get_num_threads(), "-p", prompt, "-n", new, "-r", 1, "-o", "json")
    return json.loads(_output(clone / "build/bin/llama-bench", "-m", path, *options))[0]["avg_ts"]


def first_answers(path: Path) -> Row:
    with tempfile.TemporaryDirectory() as empty:
        command = (sys.executable, "-m", "benchmarks.cpu_job", path, torch.get_num_threads())
        cold, warm = (json.loads(_output(*command, NUMBA_CACHE_DIR=empty)) for _ in range(2))
    return {"cold_seconds": cold["seconds"], "warm_seconds": warm["seconds"], "peak_bytes": warm["peak_bytes"]}


def measure(form: str, paths: dict[str, Path], clone: Path, turns: int) -> Row:
    """A GGUF file stands beside llama.cpp, and a checkpoint beside our own bf16."""
    model, path = load(paths[form]), paths[form]
    works = {"decode": partial(decode, model), "prefill": partial(prefill, model)}
    if form in GGUF_TYPES:
        others = {
            "decode": partial(theirs, path, clone, 0, DECODED),
            "prefill": partial(theirs, path, clone, PREFILLED, 0),
        }
    else:
        plain = load(paths["bf16"])
        prefill(plain), decode(plain)
        others = {"decode": partial(decode, plain), "prefill": partial(prefill, plain)}
    if form == "Q4_0":
        works["at_once"], others["at_once"] = partial(decode, model, AT_ONCE), works["decode"]
    row: Row = {"file_bytes": sum(file.stat().st_size for file in (path, *path.glob("*.safetensors")))}
    for name, work in works.items():
        work()
        pairs = [(work(), others[name]()) for _ in range(1 if name == "prefill" else turns)]
        row[name], row[f"{name}_ratio"] = median(ours for ours, _ in pairs), median(a / b for a, b in pairs)
    return row | (first_answers(path) if form in ("Q4_K_M", "nvfp4") else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("cases", nargs="*", metavar="MODEL[/FORMAT]", help=f"by default all of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the figures to")
    parser.add_argument("--commit", help="the commit that the rows name; by default git is asked")
    arguments, cases = parser.parse_intermixed_args(), []
    for model, _, form in (case.partition("/") for case in arguments.cases or MODELS):
        forms = (*GGUF_TYPES * model.startswith(("Nemotron", "Jamba")), "fp8", "nvfp4")
        if model not in MODELS or form not in ("", *forms):
            parser.error(f"A model is one of {', '.join(MODELS)}, and its format one of {', '.join(forms)}.")
        cases += [(model, each) for each in ([form] if form else forms)]
    torch.set_num_threads(arguments.threads)
    logging.disable_progress_bar()
    setting = {"threads": arguments.threads, "machine": platform.machine(), "path": instructions(target())}
    names = provenance(arguments.commit)
    for model, form in cases:
        paths = {each: prepared(model, each, arguments.clone, arguments.scratch) for each in ("bf16", form)}
        figures = measure(form, paths, arguments.clone, arguments.turns)
        print(line := json.dumps({"model": model, "format": form, **figures, **setting, **names}), flush=True)
        if arguments.out:
            with arguments.out.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
