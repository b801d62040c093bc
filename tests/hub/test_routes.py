"""Whatever one command writes, every route reads: each writer against each reader."""

import sys

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, FineGrainedFP8Config, pipeline
from trl.trainer.utils import create_model_from_path

from ..loading.checkpoints import WIDE_NEMOTRON, as_bytes, load, read, stock_class, with_unused
from ..serving.helpers import serving
from ..tiny import close, random_ids
from ..tuning.conftest import fresh_accelerate  # noqa: F401
from ..tuning.helpers import tokenizer
from .helpers import command, run

MODELS = {"kimi_linear": {}, "kimi_k3": {}, "nemotron_h-moe": WIDE_NEMOTRON, "puzzle": {}, "bolt": {}}
MODELS |= {name: {} for name in ("nano_omni", "nano_vl", "jamba", "plamo2", "phi4flash")}
QUICK = ("kimi_linear", "bolt")
WRITERS = ("save", "export", "fp8", "nvfp4", "fp8 saved", "nvfp4 exported", "merge", "fp8 merged", "fp8 on load")
IDS = random_ids(1, 6)
REMOTE_USER = """
import sys
sys.modules.update(dict.fromkeys(["hybridlm", "modeling"]))
import torch
from transformers import AutoModelForCausalLM, pipeline

ids, wanted = torch.load(sys.argv[1])
for folder, (logits, names) in wanted.items():
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules"), folder
    type(model).from_pretrained(folder).save_pretrained(folder + " again")
    again = pipeline("text-generation", folder + " again", tokenizer=folder, trust_remote_code=True).model
    for each in (model, again):
        torch.testing.assert_close(each(ids).logits, logits, atol=3e-4, rtol=0)
    assert set(again.unused) == names, folder
"""


class Written(dict):
    """Each writer's folder and the logits of the model that it stands for, written when first asked for."""

    def __init__(self, parent):
        self.parent = parent

    def __missing__(self, key):
        name, writer = key
        folder = self.parent / f"{name} {writer}"
        if writer == "source":
            model = with_unused(name, folder, **MODELS[name])
        elif writer in ("export", "nvfp4 exported"):
            source, logits = self[name, "source" if writer == "export" else "nvfp4"]
            command("export", source, folder)
            return self.setdefault(key, (folder, logits))
        elif writer in ("fp8", "nvfp4"):
            command("quantize", self[name, "source"][0], folder, "--format", writer)
            model = load(folder).dequantize()
        else:
            rounding = FineGrainedFP8Config(weight_block_size=None) if writer == "fp8 on load" else None
            quantised = writer in ("fp8 saved", "fp8 merged")
            model = load(self[name, "fp8" if quantised else "source"][0], quantization_config=rounding)
            if "merge" in writer:
                lora = LoraConfig(r=2, target_modules=r".*\.(o|out)_proj", init_lora_weights=False)
                model = get_peft_model(model, lora).merge_and_unload()
            model.save_pretrained(folder)
        if not (folder / "tokenizer.json").exists():
            tokenizer().save_pretrained(folder)
        return self.setdefault(key, (folder, model.eval()(IDS).logits.detach()))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return Written(tmp_path_factory.mktemp("routes"))


def by_class(folder):
    return getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(folder)


READERS = {
    "Auto": load,
    "class": by_class,
    "pipeline": lambda folder: pipeline("text-generation", str(folder), device="cpu").model,
    "TRL": lambda folder: create_model_from_path(str(folder), device_map=None),
}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
@pytest.mark.parametrize("writer", WRITERS)
def test_every_reader_in_this_process(written, name, writer):
    folder, logits = written[name, writer]
    source = load(written[name, "source"][0])
    for route, reader in READERS.items():
        model = reader(folder)
        assert type(model) is type(source) and as_bytes(model.unused) == as_bytes(source.unused), route
        close(model(IDS).logits, logits)
    command("verify", folder, "--headers-only")


@pytest.mark.parametrize("name", ["jamba", "nemotron_h-moe", "kimi_linear"])
@pytest.mark.parametrize("writer", ["fp8", "nvfp4", "fp8 saved", "fp8 on load"])
def test_transformers_own_class_reads_a_quantised_copy_rightly_or_refuses(written, name, writer):
    """It rounds the activations too. Without their scales, the weights give an error of about 1."""
    folder, logits = written[name, writer]
    if writer in ("nvfp4", "fp8 on load"):
        with pytest.raises((RuntimeError, ValueError), match="mismatch|conversion|scale_fmt"):
            stock_class(name).from_pretrained(folder)
    else:
        model, report = stock_class(name).from_pretrained(folder, output_loading_info=True)
        errors = (model(IDS).logits - logits).norm(dim=-1) / logits.norm(dim=-1)
        assert not report["missing_keys"] and errors.median() < 0.2


@pytest.mark.slow
def test_remote_code_reads_and_saves_them(written, tmp_path):
    wanted = {}
    for name, writer in [("bolt", "fp8"), ("bolt", "fp8 merged"), ("kimi_linear", "nvfp4"), ("puzzle", "export")]:
        folder, logits = written[name, writer]
        if writer == "fp8 merged":
            command("export", folder, folder := tmp_path / "merged")
        wanted[str(folder)] = logits, set(load(folder).unused)
    torch.save((IDS, wanted), tmp_path / "wanted.pt")
    run(sys.executable, "-c", REMOTE_USER, tmp_path / "wanted.pt", cwd=tmp_path)
    assert all(
        read(written.parent / f"{folder} again").keys() == read(written.parent / folder).keys() for folder in wanted
    )


@pytest.mark.slow
@pytest.mark.once
def test_verify_runs_a_quantised_wrapper(written, capsys):
    command("verify", written["nano_omni", "nvfp4"][0])
    assert "run: generated" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(("name", "writer"), [("kimi_linear", "nvfp4"), ("bolt", "fp8")])
def test_the_server_answers_as_generate_does(written, name, writer):
    folder, chat = written[name, writer][0], [{"role": "user", "content": "w1 w2"}]
    prompt = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    new = load(folder).generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
    with serving(folder) as served:
        body = {"messages": chat, "max_tokens": 4, "temperature": 0}
        answer = served.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]
    assert answer.split() == tokenizer().decode(new, skip_special_tokens=True).split() != []
