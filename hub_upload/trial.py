"""Loads an export as its users will, without hybridlm, and prints what happened as JSON. Runs as a script."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

NEW_TOKENS = 8


@torch.no_grad()
def trial(folder: str, auto_class: str, dtype: str, device: str) -> dict[str, Any]:
    auto = getattr(transformers, auto_class)
    model = auto.from_pretrained(folder, trust_remote_code=True, dtype=dtype, device_map=device)
    rows, tokenizer = model.get_input_embeddings().num_embeddings, None
    ids = torch.randint(rows, (1, 12), generator=torch.Generator().manual_seed(0))
    if any(Path(folder).glob("tokenizer*")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
        if not ids.numel() or ids.max() >= rows:
            raise ValueError(f"The tokenizer gives the ids {ids[0].tolist()}, but the embedding has {rows} rows.")
    ids = ids.to(model.device)
    if not model.can_generate():
        return {"finite": bool(model(ids)[0].isfinite().all())}
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        use_cache=True,
        **options,
    )
    cached = torch.cat(out.logits).float()
    uncached = model(out.sequences[:, :-1], use_cache=False).logits[0, -NEW_TOKENS:].float()
    # The median, because rounding can send one token to another expert.
    error = ((cached - uncached).norm(dim=-1) / uncached.norm(dim=-1).clamp(min=1e-12)).quantile(0.5)
    return {
        "finite": bool(cached.isfinite().all() and uncached.isfinite().all()),
        "error": error.item(),
        "text": tokenizer.decode(out.sequences[0]) if tokenizer else out.sequences[0, -NEW_TOKENS:].tolist(),
    }


if __name__ == "__main__":
    sys.modules["modeling"] = None  # type: ignore[assignment]
    transformers.logging.disable_progress_bar()
    print(json.dumps(trial(*sys.argv[1:])))
