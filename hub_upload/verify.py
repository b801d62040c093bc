"""Checks a checkpoint: its code, its tensors' names and shapes, and a run in a clean process."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from modeling.families import FAMILIES
from modeling.loading.files import INDEX, CheckpointError, read_json, read_text

from .checkpoint import CONFIG, Checkpoint, family_code, family_name
from .export import TEXT_FILES, files_matching, link_or_copy, write_code, write_settings, write_weights

TOLERANCE = {"float32": 1e-2, "auto": 0.2}  # relative; some GPU kernels round float32 products to 10 bits
HEADROOM = 1.3


def check_code(folder: Path, code: dict[str, str]) -> None:
    for name, text in code.items():
        if not (folder / name).is_file() or read_text(folder / name).splitlines() != text.splitlines():
            raise CheckpointError(
                f"{folder / name} is missing, or is not what this version of hybridlm writes. "
                "Export the folder again with `hybridlm export`."
            )
    print(f"code: {len(code)} files, as this version writes them")


def why_no_export(checkpoint: Checkpoint) -> str | None:
    """What keeps transformers from loading the folder with our code, if `hybridlm export` would mend it."""
    folder, auto_map = checkpoint.folder, checkpoint.settings.get("auto_map")
    code_repo = str(auto_map.get("AutoConfig")).rpartition("--")[0] if isinstance(auto_map, dict) else None
    if auto_map != checkpoint.auto_map(code_repo):
        return f"the auto_map of {CONFIG} does not name our classes"
    if checkpoint.tokenizer_settings.get("auto_map") != checkpoint.tokenizer_auto_map(code_repo):
        return "the auto_map of tokenizer_config.json does not name our class"
    if code_repo:
        print(f"code: in {code_repo}, which is not checked; this version's code stands in for it")
    else:
        check_code(folder, checkpoint.code())
    for name in files_matching(folder, [CONFIG, INDEX, *TEXT_FILES]):
        if read_text(folder / name).encode() != (folder / name).read_bytes():
            return f"{name} is not plain UTF-8 without a byte-order mark"
    if (folder / INDEX).exists() and "metadata" not in read_json(folder / INDEX):
        return f"{INDEX} has no `metadata`"
    return None


def free_memory() -> int:
    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        return min(free, int(text))
    return free


def run_trial(checkpoint: Checkpoint, files: list[Path], dtype: str, device: str) -> None:
    """Runs a scratch export of the folder, so that no code but ours is run."""
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch, "repo")
        repo.mkdir()
        write_settings(checkpoint, repo, None)
        write_code(checkpoint.code(), repo)
        write_weights(checkpoint, files, repo, link_or_copy if os.name == "nt" else os.symlink)
        script = Path(__file__).with_name("trial.py")
        done = subprocess.run(
            [sys.executable, script, repo, checkpoint.auto_class, dtype, device],
            env={**os.environ, "HF_MODULES_CACHE": str(Path(scratch, "modules")), "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        cause = "it was killed, perhaps for lack of memory" if done.returncode < 0 else done.stderr.strip()[-1500:]
        raise CheckpointError(f"{checkpoint.folder} does not run (--headers-only skips this step): {cause}")
    result = json.loads(done.stdout.splitlines()[-1])
    if not result["finite"]:
        raise CheckpointError(f"{checkpoint.folder} gives NaN or infinite outputs. Check the run that wrote it.")
    if "error" not in result:
        print("run: outputs are finite")
    elif result["error"] > TOLERANCE[dtype]:
        raise CheckpointError(
            f"{checkpoint.folder}: cached and uncached logits differ by {result['error']:.1e}, more than "
            f"{TOLERANCE[dtype]}. Try HYBRIDLM_BACKEND=torch, and report it with the output of `hybridlm doctor`."
        )
    else:
        print(f"run: generated {result['text']!r}; cached and uncached logits differ by {result['error']:.1e}")


def verify(folder: Path, *, code_only: bool = False, headers_only: bool = False, device: str = "cpu") -> str | None:
    """Raises if the checkpoint is bad. Returns why a sound one must be exported before it is published, or None."""
    if not (folder / CONFIG).exists() and not any(folder.glob("*.safetensors")):
        for name in map(family_name, FAMILIES):
            if (folder / f"modeling_{name}.py").exists():
                check_code(folder, family_code(name))
                return None
    checkpoint = Checkpoint.read(folder)
    print(f"config: {checkpoint.model_type}")
    reason = why_no_export(checkpoint)
    if code_only:
        return reason
    files, shapes = checkpoint.checked_weights()
    stored = sum(file.stat().st_size for file in files)
    print(f"tensors: {len(shapes):,} in {len(files)} file(s), {stored / 1e6:,.1f} MB; they fit the config")
    quantised = any(hasattr(c, "quantization_config") for c in (checkpoint.config, checkpoint.config.get_text_config()))
    in_float32, free = 4 * sum(map(math.prod, shapes.values())), free_memory()
    if headers_only:
        print("run: skipped")
    elif device == "cpu" and HEADROOM * stored > free:
        print(f"run: skipped, since only {free / 1e9:.1f} GB of memory is free; --device auto uses GPUs too")
    else:
        exact = device == "cpu" and not quantised and HEADROOM * in_float32 <= free
        run_trial(checkpoint, files, "float32" if exact else "auto", device)
    return reason
