"""Checks that an export's users get the token ids of the tokenizer's own file."""

from pathlib import Path

from tokenizers import Tokenizer

from modeling.compat.tokenizers import load_without_hybridlm
from modeling.loading.files import CheckpointError
from modeling.tokenization import TOKENIZER_CONFIG, TOKENIZER_FILE

from .checkpoint import Checkpoint
from .passages import TOKENIZER_PROBES

Ids = list[list[int]]  # for each probe
_REMEDY = "Export the folder again with `hybridlm export`."


def check_ids(got: Ids, want: Ids, reader: str, file: str | Path) -> None:
    for text, got_ids, want_ids in zip(TOKENIZER_PROBES, got, want, strict=True):
        if got_ids != want_ids:
            raise CheckpointError(f"{reader} gives other token ids than {file} for {text[:30]!r}. {_REMEDY}")


def _ids_in(path: Path) -> Ids:
    file = Tokenizer.from_file(str(path))
    file.no_padding()
    file.no_truncation()
    return [file.encode(text, add_special_tokens=False).ids for text in TOKENIZER_PROBES]


def check_tokenizer(checkpoint: Checkpoint, export: Path) -> Ids | None:
    """`export` is the checkpoint's folder, or a scratch export of it. Returns the ids of the tokenizer's own file."""
    if checkpoint.tokenizer_class is None:
        print("tokenizer: not checked, since the folder has no tokenizer file that we read")
        return None
    own, settings = checkpoint.own_tokenizer, checkpoint.tokenizer_folder / TOKENIZER_CONFIG
    try:
        tokenizer = own.from_pretrained(export) if own else load_without_hybridlm(export, config=checkpoint.config)
        ids = tokenizer(TOKENIZER_PROBES, add_special_tokens=False, verbose=False).input_ids
    except Exception as error:  # a wrong setting makes transformers raise almost anything
        raise CheckpointError(f"The tokenizer does not load: {error}\nMend {settings}.") from error
    reader = f"{type(tokenizer).__name__}, as {settings} sets it up,"
    if own and (export / (name := own.vocab_files_names["vocab_file"])).exists():
        if tokenizer.is_fast and (export / TOKENIZER_FILE).exists():  # users without trust_remote_code get this file
            check_ids(_ids_in(export / TOKENIZER_FILE), ids, TOKENIZER_FILE, checkpoint.tokenizer_folder / name)
    else:
        name = TOKENIZER_FILE
        check_ids(ids, _ids_in(export / name), reader, name)
    if type(tokenizer) is not checkpoint.tokenizer_class:  # the probes cannot try every rule
        raise CheckpointError(f"{reader} has its own rules for token ids, and ignores those of {name}. {_REMEDY}")
    print(f"tokenizer: the ids are those of {name}")
    return ids
