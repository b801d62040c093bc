"""Loads an export as its users will, without hybridlm, and prints what happened as JSON. Runs as a script."""

import gc
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import TypedDict

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

NEW_TOKENS = 8
PROMPT = "The capital of France is"


class Job(TypedDict):
    folder: str
    gguf_file: str | None  # the path of a file that holds the weights, where the folder has none
    auto_class: str
    dtype: str
    device: str
    passages: dict[str, str]
    probes: list[str]
    placeholders: list[int]  # tokens that stand for media, which the model refuses to read
    peer: str | None  # the module and name that transformers' own class would have, if it is to be compared
    kernel_packages: list[str]


class Difference(TypedDict):
    relative: float
    largest: float


class Report(TypedDict, total=False):
    finite: bool
    probe_ids: list[list[int]]
    generated: str | list[int]
    cached: Difference
    losses: dict[str, float]
    vocabulary: int
    peer: Difference
    peer_failure: str


def difference(got: Tensor, want: Tensor) -> Difference:
    """Each row is a position. The median is judged, because rounding can send one token to another expert."""
    relative = ((got - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-12)).quantile(0.5)
    return {"relative": relative.item(), "largest": (got - want).abs().max().item()}


def output(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """The logits, or an inner model's hidden states, with a row for each position."""
    return model(ids.to(model.device), use_cache=False, return_dict=True)[0].flatten(0, -2).float().cpu()


def without(ids: Tensor, tokens: list[int]) -> Tensor:
    return ids[~torch.isin(ids, torch.tensor(tokens, dtype=ids.dtype))][None]


def encode(tokenizer: PreTrainedTokenizerBase, text: str, rows: int) -> Tensor:
    ids = tokenizer(text, return_tensors="pt").input_ids
    if ids.numel() and ids.max() >= rows:
        raise ValueError(f"The tokenizer gives the id {ids.max()}, but the embedding has {rows} rows.")
    return ids


def generate(model: PreTrainedModel, ids: Tensor, banned: list[int]) -> tuple[Tensor, Tensor]:
    """The whole text, and the logits that the cache gave for its new tokens."""
    ids = ids.to(model.device)
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        use_cache=True,
        do_sample=False,
        num_beams=1,
        suppress_tokens=banned or None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return out.sequences, torch.cat(out.logits).float().cpu()


def run_ours(job: Job) -> tuple[Report, list[Tensor], Tensor]:
    """Runs the export. Returns the report, the inputs that were read, and the outputs for them."""
    folder, report = job["folder"], Report()
    auto = getattr(transformers, job["auto_class"])
    options = {"trust_remote_code": True, "dtype": job["dtype"], "device_map": job["device"]}
    if job["gguf_file"]:  # without hybridlm, AutoConfig cannot read the file
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        options.update(config=config, gguf_file=job["gguf_file"])
    model = auto.from_pretrained(folder, **options)
    rows, tokenizer, passages = model.get_input_embeddings().num_embeddings, None, {}
    prompt = torch.randint(rows, (1, 12), generator=torch.Generator().manual_seed(0))
    if any(Path(folder).glob("tokenizer*")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        report["probe_ids"] = tokenizer(job["probes"], add_special_tokens=False).input_ids
        prompt = encode(tokenizer, PROMPT, rows)
        if not prompt.numel():
            raise ValueError(f"The tokenizer gives no ids for {PROMPT!r}.")
        encoded = {name: encode(tokenizer, text, rows) for name, text in job["passages"].items()}
        passages = {name: ids for name, ids in encoded.items() if ids.numel() > 1}
    inputs = [without(ids, job["placeholders"]) for ids in (*passages.values(), prompt)]
    outputs = [output(model, ids) for ids in inputs]
    report["finite"] = all(values.isfinite().all() for values in outputs)
    if report["finite"] and model.can_generate():
        report["vocabulary"] = outputs[0].shape[-1]
        report["losses"] = {
            name: F.cross_entropy(logits[:-1], ids[0, 1:]).item()
            for name, ids, logits in zip(passages, inputs, outputs)
        }
        text, cached = generate(model, inputs[-1], job["placeholders"])
        uncached = output(model, text[:, :-1])[-NEW_TOKENS:]
        report["finite"] = bool(cached.isfinite().all() and uncached.isfinite().all())
        report["cached"] = difference(cached, uncached)
        report["generated"] = tokenizer.decode(text[0]) if tokenizer else text[0, -NEW_TOKENS:].tolist()
    return report, inputs, torch.cat(outputs)


def find_peer(path: str, kernel_packages: list[str]) -> type[PreTrainedModel] | None:
    """Imports transformers' class with the kernel packages hidden, since 5.17 would call them on the CPU too."""
    module, _, name = path.rpartition(".")
    if importlib.util.find_spec(module.rpartition(".")[0]) is None:
        return None
    imported = {package: sys.modules[package] for package in kernel_packages if package in sys.modules}
    sys.modules.update(dict.fromkeys(kernel_packages))  # type: ignore[arg-type]
    try:
        return getattr(importlib.import_module(module), name, None)
    finally:
        for package in kernel_packages:
            del sys.modules[package]
        sys.modules.update(imported)


def run_peer(job: Job, peer: type[PreTrainedModel], inputs: list[Tensor]) -> Tensor:
    options = {"dtype": job["dtype"], "device_map": job["device"], "output_loading_info": True}
    model, loading = peer.from_pretrained(job["folder"], **options)
    if loading["missing_keys"]:
        raise ValueError(f"it finds no {min(loading['missing_keys'])} in the checkpoint")
    return torch.cat([output(model, ids) for ids in inputs])


@torch.no_grad()
def trial(job: Job) -> Report:
    report, inputs, outputs = run_ours(job)
    if job["peer"] and report["finite"] and (peer := find_peer(job["peer"], job["kernel_packages"])):
        gc.collect()  # only one of the two models need fit in memory
        try:
            report["peer"] = difference(outputs, run_peer(job, peer, inputs))
        except Exception as error:  # a failure of transformers' class is reported apart from ours
            report["peer_failure"] = f"{type(error).__name__}: {error}"
    return report


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["hybridlm", "modeling"]))  # type: ignore[arg-type]
    transformers.logging.disable_progress_bar()
    print(json.dumps(trial(json.loads(sys.argv[1]))))
