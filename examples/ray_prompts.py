"""Continues every prompt of a large file, with a copy of the model on each GPU of a Ray cluster.

    python examples/ray_prompts.py MODEL prompts.jsonl answers/ [--replicas N] [--ray-address auto]

Each line is a JSON object with a `prompt`. It comes out with `answer` and `error` added, in any order.
"""

import argparse
from pathlib import Path

import ray
from hybridlm.serving.cluster import connected
from transformers import AutoModelForCausalLM, AutoTokenizer


class Answer:
    def __init__(self, name: str, max_new_tokens: int) -> None:
        import hybridlm  # noqa: F401  (each worker has to register the models)

        self.model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
        self.tokenizer, self.max_new_tokens = AutoTokenizer.from_pretrained(name), max_new_tokens

    def __call__(self, rows: dict) -> dict:
        prompts = [self.tokenizer.encode(text) if isinstance(text, str) and text else [] for text in rows["prompt"]]
        outputs = self.model.generate_batch(prompts, max_new_tokens=self.max_new_tokens, persistent_manager=True)
        answers = [self.tokenizer.decode(o.generated_tokens, skip_special_tokens=True) for o in outputs.values()]
        return {**rows, "answer": answers, "error": [output.error or "" for output in outputs.values()]}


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
    with connected(args.ray_address):
        gpus, rows = int(ray.cluster_resources().get("GPU", 0)), ray.data.read_json(str(args.prompts.absolute()))
        if "prompt" not in (rows.columns() or ()):
            parser.error(f"the lines of {args.prompts} have no `prompt`")
        rows.map_batches(
            Answer,
            fn_constructor_args=(model, args.max_new_tokens),
            batch_size=2048,  # many times the requests that run at once, so that the engine stays full
            compute=ray.data.ActorPoolStrategy(size=args.replicas or gpus or 1),
            num_gpus=min(gpus, 1),
        ).write_json(str(args.answers.absolute()), force_ascii=False)


if __name__ == "__main__":
    main()
