"""The command line. Each command imports its module when it runs, so that --help need not wait for torch."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path


def _at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"it must be at least {low}")
        return int(text)

    return whole_number


def _named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError("it must be NAME=PATH")
    return name, os.path.expanduser(path)  # a shell leaves a ~ after the = alone


def _add_serving(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    serve = add_command("serve", help="run a server with OpenAI's and Anthropic's APIs")
    chat = add_command("chat", help="chat with a model in the terminal")
    add_command("eval", help="run lm-eval's command line, in which `--model hybridlm` is our engine")
    for add in (serve.add_argument, chat.add_argument):
        add("model", metavar="MODEL", help="a checkpoint's or an adapter's folder or hub id, or a GGUF file")
        add("--base", help="the model that an adapter as MODEL is for (default: the one that it names)")
        add("--device", default="auto", help="where to run: auto (the default), cuda or cpu")
        add("--dtype", default="auto", help="such as bfloat16 (default: the checkpoint's)")
        add("--state-dtype", "--mamba-ssm-cache-dtype", choices=["float32", "float16"], help="default: float32")
        add("--kv-cache-dtype", choices=["auto", "fp8"], help="of keys and values (default: auto, the model's)")
        add("--no-fp8-activations", dest="fp8_activations", action="store_false", help="keep them wide in FP8 models")
        add("--drafter", help="for drafts: lookup, mtp, or a block drafter's or smaller model's folder or hub id")
        add("--chat-template", metavar="FILE", type=Path, help="a Jinja template in place of the tokenizer's")
        add("--max-model-len", type=_at_least(2), help="tokens of a prompt and its answer (default: the model's)")
    add = serve.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")
    add("--api-key", help="the key that clients must send (default: HYBRIDLM_API_KEY, or none)")
    add("--served-model-name", help="the name that clients ask for (default: MODEL)")
    add("--max-requests-per-batch", "--max-num-seqs", type=_at_least(1), help="sequences at once (default: 256)")
    add("--max-batch-tokens", "--max-num-batched-tokens", type=_at_least(1), help="tokens in one pass")
    add("--max-memory-percent", type=float, help="the cache's share of the free memory (default: 0.8)")
    add("--max-queue-size", type=_at_least(0), default=2048, help="sequences that may wait (default: 2048)")
    add("--drain-seconds", type=_at_least(0), default=25, help="for open requests after SIGTERM (default: 25)")
    add(
        "--adapter",
        dest="adapters",
        metavar="NAME=PATH",
        type=_named_path,
        action="append",
        default=[],
        help="offer a PEFT adapter as the model NAME; may be repeated",
    )
    add = serve.add_argument_group("one model in several processes, under torchrun").add_argument
    add("--tp-size", "--tensor-parallel-size", type=_at_least(1), help="processes that divide the heads and channels")
    add("--ep-size", type=_at_least(1), help="processes that divide the experts")
    add("--pp-size", "--pipeline-parallel-size", type=_at_least(1), help="processes that divide the layers")
    add = serve.add_argument_group("several copies of the model, on Ray Serve").add_argument
    add("--replicas", type=_at_least(1), help="the number of copies")
    add("--replica-gpus", type=_at_least(1), help="GPUs of each copy (default: 1, if there are any)")
    add("--ray-address", help="a cluster's, or auto (default: start Ray on this machine)")
    chat.add_argument("--system", help="the system message")
    chat.add_argument("--max-tokens", type=_at_least(1), help="of one answer (default: until the context is full)")
    chat.add_argument("--temperature", type=float, help="default: the checkpoint's")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        "hybridlm", description="Serves hybrid language models, and publishes them as remote-code repos."
    )
    commands = root.add_subparsers(dest="command", required=True)

    export = commands.add_parser("export", help="write a checkpoint and its code as one repo")
    export.add_argument("source", metavar="SRC", nargs="?", help="a checkpoint's or an adapter's folder or hub id")
    export.add_argument("destination", metavar="DST", nargs="?", type=Path, help="the folder to write")
    export.add_argument("--all", metavar="DIR", type=Path, help="write each family's code repo into DIR instead")
    export.add_argument("--code-only", action="store_true", help="leave the weights out")
    export.add_argument("--code-repo", metavar="ORG/NAME", help="leave the code out, and point at this code repo")
    export.add_argument(
        "--auto-architecture",
        action=argparse.BooleanOptionalAction,
        help="name an Auto class in `architectures`, so that `transformers serve` and TRL run the export's code; "
        "vLLM cannot read that (default: as the source has it)",
    )
    export.add_argument(
        "--link", action="store_true", help="hard-link the weights; a write into the source's files then changes both"
    )

    quantize = commands.add_parser("quantize", help="write an export whose weights are in 8 or 4 bits")
    quantize.add_argument("source", metavar="SRC", help="a checkpoint's or an adapter's folder or hub id")
    quantize.add_argument("destination", metavar="DST", type=Path, help="the folder to write")
    quantize.add_argument("--format", dest="format_name", choices=["fp8", "nvfp4"], required=True)
    for command in (export, quantize):
        command.add_argument("--revision", help="the branch, tag or commit of a hub id")
        command.add_argument("--force", action="store_true", help="replace an earlier model folder")

    verify = commands.add_parser("verify", help="check a checkpoint, an adapter or a GGUF file, then run it")
    upload = commands.add_parser("upload", help="verify an export, then publish it")
    for command in (verify, upload):
        command.add_argument("folder", metavar="DIR", type=Path)
        command.add_argument("--headers-only", action="store_true", help="check names and shapes, but do not run")
        command.add_argument("--code-only", action="store_true", help="leave the weights out")
        command.add_argument("--device", default="cpu", help="where to run: cpu (the default), cuda or auto")
    verify.add_argument("--compare", action="store_true", help="also compare the logits with transformers' own class")
    for command in (export, quantize, verify):
        command.add_argument("--base", help="the model that an adapter is merged into (default: the one that it names)")
    upload.add_argument("repo", metavar="REPO", help="ORG/NAME, created if need be")
    upload.add_argument("--private", action="store_true", help="create a private repo, and refuse a public one")
    upload.add_argument("--revision", help="the branch, created if need be")
    upload.add_argument("--pull-request", action="store_true", help="open a pull request")
    upload.add_argument("--dry-run", action="store_true", help="verify and list the files, but send nothing")

    _add_serving(commands.add_parser)
    commands.add_parser("doctor", help="show the versions, the device and each operation's back end")
    return root


def run(arguments: list[str] | None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["eval"]:  # the rest is lm-eval's to parse
        from .serve import evaluate

        return evaluate(arguments[1:])
    options = vars(parser().parse_args(arguments))
    command = options.pop("command")
    if command == "export":
        parent = options.pop("all")
        for_one = any(options[key] for key in ("source", "revision", "code_repo", "link", "base"))
        if for_one if parent else not options["destination"]:
            parser().error("export takes SRC DST, or --all DIR")
        if parent and options["auto_architecture"] is not None:
            parser().error("--all writes code repos, which have no `architectures`")
        from .export import export, export_all

        if parent:
            written = export_all(parent, options["force"])
        else:
            export(**options)
            written = [options["destination"]]
        print("\n".join(f"wrote {folder}" for folder in written))
    elif command == "quantize":
        from .quantize import quantize

        print(quantize(**options))
    elif command == "verify":
        from .verify import verify

        reason = verify(**options)
        print(f"ok, but run `hybridlm export` before publishing it: {reason}" if reason else "ok")
    elif command == "upload":
        from .upload import upload

        upload(**options)
    elif command == "serve":
        from .serve import serve

        serve(**options)
    elif command == "chat":
        from .serve import chat

        chat(**options)
    else:
        from .doctor import doctor

        doctor()


def main(arguments: list[str] | None = None) -> None:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-written folder is removed
    try:
        run(arguments)
    except KeyboardInterrupt:
        sys.exit("hybridlm: interrupted")
    except (ValueError, OSError) as error:
        from huggingface_hub import get_token

        message, token = f"hybridlm: {error}", get_token()
        sys.exit(message.replace(token, "<token>") if token else message)  # a server may quote the request
    finally:
        signal.signal(signal.SIGTERM, before)
