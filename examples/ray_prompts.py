"""Continues every prompt of a large file, with a copy of the model on each GPU of a Ray cluster.

    python examples/ray_prompts.py MODEL prompts.jsonl answers/ [--replicas N] [--ray-address auto]

Each line is a JSON object with a `prompt`. It comes out in answers/answers.jsonl with `answer` and `error` added,
in any order. The file of prompts must fit in memory.
"""

import argparse
import io
import json
from pathlib import Path

import ray
from hybridlm.serving.cluster import connected
from pydantic_core import from_json
from transformers import AutoModelForCausalLM, AutoTokenizer


def read_lines(path: Path) -> list[str]:
    """The lines stay text. Ray's own reader would turn a value such as "2024-01-01" into a number."""
    data, lines = path.read_bytes(), []
    for number, line in enumerate(io.StringIO(data.decode(json.detect_encoding(data)), newline=None), 1):
        if line.strip():
            try:
                row = from_json(line)
            except ValueError as error:
                raise ValueError(f"line {number} is not JSON ({error})") from None
            if not (isinstance(row, dict) and isinstance(row.get("prompt"), str)):
                raise ValueError(f"line {number} is not an object with a text as its `prompt`")
            lines.append(line)
    if not lines:
        raise ValueError("it has no prompts")
    return lines


class Answer:
    def __init__(self, name: str, max_new_tokens: int) -> None:
        import hybridlm  # noqa: F401  (each worker has to register the models)

        self.model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
        self.tokenizer, self.max_new_tokens = AutoTokenizer.from_pretrained(name), max_new_tokens

    def __call__(self, batch: dict) -> dict:
        rows = [json.loads(line) for line in batch["item"]]
        prompts = [self.tokenizer.encode(row["prompt"]) if row["prompt"] else [] for row in rows]
        outputs = self.model.generate_batch(prompts, max_new_tokens=self.max_new_tokens, persistent_manager=True)
        for row, output in zip(rows, outputs.values()):
            row["answer"] = self.tokenizer.decode(output.generated_tokens, skip_special_tokens=True)
            row["error"] = output.error or ""
        return {"line": [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("answers", type=Path, help="a new folder")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--replicas", type=int, help="default: one for each GPU")
    parser.add_argument("--ray-address", help="default: start Ray on this machine")
    args = parser.parse_args()
    if args.answers.exists():
        parser.error(f"{args.answers} exists, and its rows would mix with the new ones. Name a new folder.")
    model = str(Path(args.model).absolute()) if Path(args.model).exists() else args.model
    try:
        lines = read_lines(args.prompts)
    except (OSError, ValueError) as error:
        parser.error(f"{args.prompts}: {error}")
    with connected(args.ray_address):
        gpus = int(ray.cluster_resources().get("GPU", 0))
        answers = ray.data.from_items(lines).map_batches(
            Answer,
            fn_constructor_args=(model, args.max_new_tokens),
            batch_size=2048,  # many times the requests that run at once, so that the engine stays full
            compute=ray.data.ActorPoolStrategy(size=args.replicas or gpus or 1),
            num_gpus=min(gpus, 1),
        )
        args.answers.mkdir(parents=True)
        with (args.answers / "answers.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(row["line"] for row in answers.iter_rows())


if __name__ == "__main__":
    main()
