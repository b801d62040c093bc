"""Checks a checkpoint: its code, its tokenizer, its tensors' names and shapes, and a run in a clean process."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from modeling.families import FAMILIES, public_name
from modeling.loading.files import INDEX, CheckpointError, read_json, read_text, weight_files
from modeling.loading.gguf.config import model_type
from modeling.loading.gguf.file import GgufFile, open_gguf
from modeling.loading.gguf.load import check_fit
from modeling.loading.gguf.names import hub_tensors
from modeling.ops.backends import PACKAGES
from modeling.ops.linear.formats import GGUF_FORMATS
from modeling.ops.memory import free_bytes
from modeling.tokenization import TOKENIZER_CONFIG

from .checkpoint import CONFIG, FAMILY_NAMES, TEXT_FILES, Checkpoint, family_code, files_matching
from .export import write_code, write_merged, write_settings, write_weights
from .fetch import is_to_merge, with_base
from .passages import PASSAGES, TOKENIZER_PROBES
from .token_ids import check_ids, check_tokenizer
from .trial import Job, Report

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
        return f"the auto_map of {TOKENIZER_CONFIG} does not name our class"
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
    return free_bytes(torch.device("cpu"))


def peer_class(checkpoint: Checkpoint) -> str:
    """The full path of transformers' own class for the checkpoint, since our import replaces the top-level name."""
    name = public_name(checkpoint.model_class)
    return f"transformers.models.{checkpoint.model_type}.modeling_{checkpoint.model_type}.{name}"


def trial_job(
    checkpoint: Checkpoint, repo: Path, exact: bool, device: str, peer: str | None = None, gguf_file: str | None = None
) -> Job:
    return Job(
        folder=str(repo),
        gguf_file=gguf_file,
        auto_class=checkpoint.auto_class,
        dtype="float32" if exact else "auto",
        device=device,
        passages=PASSAGES,
        probes=TOKENIZER_PROBES,
        placeholders=list(checkpoint.config.placeholders()),
        peer=peer,
        kernel_packages=sorted({package.module.partition(".")[0] for package in PACKAGES.values()}),
    )


def run_trial(job: Job, folder: Path) -> Report:
    modules = Path(job["folder"]).with_name("modules")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("trial.py"), json.dumps(job)],
        env={**os.environ, "HF_MODULES_CACHE": str(modules), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = "it was killed, perhaps for lack of memory" if done.returncode < 0 else done.stderr.strip()[-1500:]
        raise CheckpointError(f"{folder} does not run (--headers-only skips this step): {cause}")
    return json.loads(done.stdout.splitlines()[-1])


def judge_run(report: Report, tolerance: float, folder: Path) -> None:
    if not report["finite"]:
        raise CheckpointError(f"{folder} gives NaN or infinite outputs. Check the run that wrote it.")
    if "cached" not in report:
        print("run: outputs are finite")
        return
    error = report["cached"]["relative"]
    if error > tolerance:
        raise CheckpointError(
            f"{folder}: cached and uncached logits differ by {error:.1e}, more than {tolerance}. "
            "Try HYBRIDLM_BACKEND=torch, and report it with the output of `hybridlm doctor`."
        )
    print(f"run: generated {report['generated']!r}; cached and uncached logits differ by {error:.1e}")
    guessing = math.log(report["vocabulary"])
    for language in PASSAGES:
        if (loss := report["losses"].get(language)) is None:
            print(f"loss: skipped for {language}, since the folder has no tokenizer that reads it")
        else:
            verdict = ", so this model does no better" if loss >= guessing else ""
            print(f"loss: {loss:.2f} a token on the {language} passage; guessing gives {guessing:.2f}{verdict}")


def judge_comparison(report: Report, peer: str, tolerance: float, folder: Path) -> None:
    if "peer_failure" in report:
        raise CheckpointError(
            f"{folder} runs with our code, but not with {peer}, so nothing was compared. Drop --compare. "
            f"Its error: {report['peer_failure'][:1500]}"
        )
    if "peer" not in report:
        print(f"compare: skipped, since transformers has no {peer.rpartition('.')[2]}")
        return
    error, largest = report["peer"]["relative"], report["peer"]["largest"]
    finding = f"{peer} differs from ours by {error:.1e}, and by {largest:.1e} at most in one output"
    if not error <= tolerance:  # NaN too
        raise CheckpointError(
            f"{folder}: {finding}. The limit is {tolerance}. Either class may be wrong; "
            "report it with the config and the output of `hybridlm doctor`."
        )
    print(f"compare: {finding}")


def save_gguf_settings(file: GgufFile, folder: Path) -> Checkpoint:
    """Writes the config and the tokenizer that a GGUF file holds, as a save of its model would."""
    FAMILIES[model_type(file)].config.from_pretrained(file.repo, gguf_file=file.name).save_pretrained(folder)
    print(f"config: {model_type(file)}")
    tokenizer = AutoTokenizer.from_pretrained(file.repo, gguf_file=file.name)
    tokenizer.save_pretrained(folder)
    print(f"tokenizer: {len(tokenizer):,} tokens, and {'a' if tokenizer.chat_template else 'no'} chat template")
    return Checkpoint.read(folder)


def verify_gguf(path: Path, headers_only: bool, device: str) -> None:
    assert (file := open_gguf(path.parent, {"gguf_file": path.name})) is not None
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = save_gguf_settings(file, Path(scratch, "source"))
        model = checkpoint.empty_model()
        check_fit(model, file, hub_tensors(file, model.base_model_prefix))
        entries = file.tensors.values()
        stored, kinds = sum(entry.nbytes for entry in entries), ", ".join(sorted({entry.kind for entry in entries}))
        print(f"tensors: {len(entries):,} in {kinds}, {stored / 1e6:,.1f} MB; they fit the config")
        loaded = sum(entry.nbytes if entry.kind in GGUF_FORMATS else 2 * math.prod(entry.shape) for entry in entries)
        free = free_memory()
        if headers_only or (device == "cpu" and HEADROOM * loaded > free):
            print("run: skipped" + ("" if headers_only else f", since only {free / 1e9:.1f} GB of memory is free"))
            return
        (repo := Path(scratch, "repo")).mkdir()
        write_settings(checkpoint, repo, None)
        write_code(checkpoint.code(), repo)
        exact = device == "cpu" and HEADROOM * 4 * sum(math.prod(entry.shape) for entry in entries) <= free
        job = trial_job(checkpoint, repo, exact, device, gguf_file=str(file.path.absolute()))
        judge_run(run_trial(job, path), TOLERANCE[job["dtype"]], path)


def verify(
    folder: Path,
    *,
    code_only: bool = False,
    headers_only: bool = False,
    device: str = "cpu",
    compare: bool = False,
    base: str | None = None,
) -> str | None:
    """Raises if the checkpoint is bad. Returns why a sound one must be exported before it is published, or None."""
    if compare and (code_only or headers_only):
        raise ValueError("--compare runs the model. Drop it, or drop --headers-only and --code-only.")
    merges = is_to_merge(folder, base, code_only)
    if folder.suffix == ".gguf" and not folder.is_dir():
        if compare or code_only:
            raise ValueError(f"{folder} has no code, and transformers cannot load it. Drop --compare and --code-only.")
        verify_gguf(folder, headers_only, device)
        return None
    if not compare and not (folder / CONFIG).exists() and not any(folder.glob("*.safetensors")):
        for name in FAMILY_NAMES:
            if (folder / f"modeling_{name}.py").exists():
                check_code(folder, family_code(name))
                return None
    merge = with_base(folder, base).merge if merges else None
    checkpoint = merge.checkpoint if merge else Checkpoint.read(folder)
    print(f"config: {checkpoint.model_type}")
    reason = f"it is an adapter for {checkpoint.folder}" if merge else why_no_export(checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch, "repo")  # a scratch export is what runs, so that no code but ours is run
        repo.mkdir()
        write_settings(checkpoint, repo, None)
        ids = check_tokenizer(checkpoint, repo if reason else folder)
        if code_only:
            return reason
        files, shapes = (weight_files(checkpoint.folder), merge.shapes) if merge else checkpoint.checked_weights()
        stored = sum(file.stat().st_size for file in files)
        print(f"tensors: {len(shapes):,} in {len(files)} file(s), {stored / 1e6:,.1f} MB; they fit the config")
        if headers_only:
            print("run: skipped")
            return reason
        free = free_memory()
        if device == "cpu" and HEADROOM * stored > free:
            shortage = f"only {free / 1e9:.1f} GB of memory is free; --device auto uses GPUs too"
            if compare:
                raise ValueError(f"--compare runs the model, but {shortage}.")
            print(f"run: skipped, since {shortage}")
            return reason
        write_code(checkpoint.code(), repo)
        if merge:
            write_merged(merge, repo)
        else:
            write_weights(checkpoint, files, repo, shutil.copyfile if os.name == "nt" else os.symlink)
        configs = (checkpoint.config, checkpoint.config.get_text_config())
        quantised = any(hasattr(config, "quantization_config") for config in configs)
        exact = device == "cpu" and not quantised and HEADROOM * 4 * sum(map(math.prod, shapes.values())) <= free
        job = trial_job(checkpoint, repo, exact, device, peer=peer_class(checkpoint) if compare else None)
        report = run_trial(job, folder)
    if ids is not None:
        check_ids(report["probe_ids"], ids, "Without hybridlm, AutoTokenizer", f"the tokenizer file in {folder}")
    judge_run(report, TOLERANCE[job["dtype"]], folder)
    if job["peer"]:
        judge_comparison(report, job["peer"], TOLERANCE[job["dtype"]], folder)
    return reason
