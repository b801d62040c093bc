"""GGUF files, against the models from which they were written."""

import copy
import io
import json
import random

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, normalizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, pipeline

from hub_upload.cli import main
from modeling.compat.gguf import read_header
from modeling.jamba import JambaForCausalLM
from modeling.kimi_linear.tokenization_kimi_linear import PATTERN
from modeling.layers.experts import ExpertList, Experts
from modeling.loading.files import CheckpointError
from modeling.loading.quantised.modules import gguf_layers
from modeling.ops.linear.dequantise import dequantise
from modeling.ops.linear.formats import GGUF_FORMATS
from modeling.ops.linear.weight import quantised_weight
from modeling.plamo2.tokenization_plamo2 import Plamo2Tokenizer

from ..hub.vocabularies import random_text, write_plamo
from ..snippets import page, run_python, snippets
from ..tiny import close, random_ids, using
from .gguf_files import CASES, TYPES, byte_level, write_file, write_gguf

FILE, IDS = {"gguf_file": "model.gguf"}, random_ids(2, 12)
TEXTS = [random_text(random.Random(seed)) for seed in range(40)] + ["a<think>b<|im_end|> c"]


def load(folder, auto=AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, **{**FILE, "dtype": torch.float32, **options})


@torch.no_grad()
def same(got, want):
    close(got(IDS)[0], want(IDS)[0])


@pytest.mark.parametrize("case", CASES)
def test_a_file_stays_packed_and_saves_as_the_hubs_layout(case, tmp_path):
    want = write_gguf(tmp_path, case)
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.get_input_embeddings().weight.dtype == model.lm_head.weight.dtype == torch.uint8
    if case != "drafting":
        assert sum(weight.nbytes for weight in model.parameters()) < 1.2 * (tmp_path / "model.gguf").stat().st_size
    (tmp_path / "model.gguf").write_bytes(b"another file")
    same(model, want)
    model.save_pretrained(tmp_path / "got")
    want.save_pretrained(tmp_path / "want")
    got, wanted = (load_file(tmp_path / name / "model.safetensors") for name in ("got", "want"))
    close(got, wanted)
    same(AutoModelForCausalLM.from_pretrained(tmp_path / "got"), want)
    assert gguf_layers(model)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q4_1", "Q4_0", "Q5_1", "Q8_0"])
def test_other_types(kind, tmp_path, said):
    want = write_gguf(tmp_path, "nemotron_h-moe", kind)
    model = load(tmp_path, dtype=None)
    assert model.dtype == torch.bfloat16 and bool(gguf_layers(model)) == (kind in GGUF_FORMATS)
    assert said("Q4_1 weights of") == (kind == "Q4_1") == said("are unpacked to")
    experts = model.backbone.layers[1].mixer.experts
    assert type(experts) is (ExpertList if kind in GGUF_FORMATS else Experts)
    assert kind not in GGUF_FORMATS or [stack.format.kernel for stack in experts.stacks()] == [kind.lower()] * 2
    same(load(tmp_path), want)


@pytest.mark.parametrize("kind", GGUF_FORMATS)
def test_each_format_is_the_packages_and_no_triton_kernel_reads_it(kind):
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    codes = torch.randint(64, (5, 2 * size), dtype=torch.uint8)
    weight = quantised_weight(GGUF_FORMATS[kind], codes)
    assert (5, 2 * weights) == (weight.N, weight.K) and weight.readable
    assert dequantise(weight, torch.float32).equal(torch.from_numpy(gguf.dequantize(codes.numpy(), TYPES[kind])))
    assert not weight._replace(data=codes.to("meta")).readable
    with using("triton"):
        assert not weight.readable


def test_generation_batching_and_drafting(tmp_path):
    want, options = write_gguf(tmp_path, "drafting"), {"max_new_tokens": 6, "do_sample": False}
    model, tokens = load(tmp_path, device_map="auto"), want.generate(IDS[:1], **options)
    assert gguf_layers(model)
    assert model.generate(IDS[:1], **options).equal(tokens)
    assert model.generate(IDS[:1], use_mtp=True, **options).equal(tokens)
    (output,) = model.generate_batch(IDS[:1].tolist(), max_new_tokens=6).values()
    assert output.generated_tokens == tokens[0, -6:].tolist()
    assert not load(tmp_path, keep_unused_tensors=False).unused


@pytest.mark.parametrize("change", ["dequantize", "move", "resize", "copy and cast"])
def test_a_tied_head_stays_tied(change, tmp_path):
    want, model = write_gguf(tmp_path, "jamba-tied"), load(tmp_path)
    if change == "move":  # stands in for a GPU
        assert not gguf_layers(model.to("meta")) and model.lm_head.weight.shape == want.lm_head.weight.shape
        return
    if change == "resize":
        model.resize_token_embeddings(300), want.resize_token_embeddings(300)
    elif change == "dequantize":
        assert not gguf_layers(model.dequantize()) and all(weight.requires_grad for weight in model.parameters())
    else:
        model, want = copy.deepcopy(model).double(), want.double()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    same(model, want)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["jamba-tied", "nemotron_h-moe"])
def test_a_gpu_gets_unpacked_weights(case, tmp_path):
    want = write_gguf(tmp_path, case)(IDS).logits
    for model in (load(tmp_path, device_map="cuda"), load(tmp_path).to("cuda")):
        assert not gguf_layers(model)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (case == "jamba-tied")
        torch.testing.assert_close(model(IDS.cuda()).logits.cpu(), want, atol=2e-2, rtol=0)


def test_a_lora_trains_loads_and_merges(tmp_path):
    settings, gradients, adapter = {"target_modules": ["in_proj", "q_proj"], "init_lora_weights": False}, [], {}
    for base in (write_gguf(tmp_path, "nemotron_h"), load(tmp_path)):
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(**settings)).train()
        model.load_state_dict(adapter, strict=False)
        adapter = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        model(IDS, labels=IDS).loss.backward()
        gradients.append({name: weight.grad for name, weight in adapter.items()})
    close(*gradients)
    model.eval().save_pretrained(tmp_path / "adapter")
    again = load(tmp_path / "adapter")
    assert again.lm_head.weight.dtype == torch.uint8 and any(path.endswith("base_layer") for path in gguf_layers(model))
    same(again, model)
    same(model.merge_and_unload(), again)


def test_other_classes_and_a_given_config(tmp_path):
    want = write_gguf(tmp_path, "jamba")
    same(load(tmp_path, JambaForCausalLM), want)
    same(inner := load(tmp_path, AutoModel), want.model)
    inner.save_pretrained(tmp_path / "inner")
    same(AutoModelForCausalLM.from_pretrained(tmp_path / "inner"), want)
    want.config.save_pretrained(tmp_path / "config")
    same(load(tmp_path, JambaForCausalLM, config=tmp_path / "config"), want)
    assert load(tmp_path, JambaForCausalLM, num_experts_per_tok=3).config.num_experts_per_tok == 3
    want.config.intermediate_size = 32
    with pytest.raises(CheckpointError, match=r"model.gguf, blk.1.ffn_\w+.weight has shape"):
        load(tmp_path, config=want.config)


def test_split_files(tmp_path):
    want = write_gguf(tmp_path, "kimi_linear", part_size=30)
    first, second, *_ = sorted(tmp_path.glob("*.gguf"))
    same(load(tmp_path, gguf_file=second.name), want)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        load(tmp_path, gguf_file=first.name)
    first.rename(tmp_path / "model.gguf")
    with pytest.raises(CheckpointError, match="model.gguf is one of 3 parts"):
        load(tmp_path)


def test_plamos_window_is_given_or_read_or_published(tmp_path, said):
    want = write_gguf(tmp_path, "plamo2", attention_window_size=4, full_attention_idx=[3], rope_theta=50.0)
    with pytest.raises(CheckpointError, match="does not say how long its attention window is"):
        load(tmp_path)
    same(load(tmp_path, attention_window_size=4, full_attention_idx=[3], rope_local_theta=1e4), want)
    want.config.save_pretrained(tmp_path)
    same(load(tmp_path), want)
    assert not said("window")
    write_gguf(tmp_path, "plamo2", rope_theta=1e6, vocab_size=352)  # the config.json is now another model's
    assert load(tmp_path).config.attention_window_size == 32768 and said("the 32,768 tokens of the published") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": lambda tensors: tensors.pop("blk.0.ssm_d")}, "lacks the tensor for model.layers.0.mamba.D"),
        ({"edit": lambda t: t.update({"blk.0.ssm_in.scale": t["blk.0.ssm_d"]})}, "holds blk.0.ssm_in.scale"),
        ({"edit": lambda t: t.update({"blk.1.ssm_d": t["blk.0.ssm_d"]})}, "holds blk.1.ssm_d"),
        ({"keys": {"jamba.ssm.state_size": None}}, "lacks the key `jamba.ssm.state_size`"),
        ({"keys": {"jamba.block_count": 2**30}}, "lacks the tensors of its"),
        ({"keys": {"general.type": "adapter"}}, "is of the type 'adapter'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_its_name(options, message, tmp_path):
    write_gguf(tmp_path, "jamba", **options)
    with pytest.raises(CheckpointError, match=f"model.gguf {message}"):
        load(tmp_path)


def test_cut_and_foreign_files_and_other_arguments_are_refused(tmp_path):
    write_gguf(tmp_path, "nemotron_h", keys=byte_level()[1])
    with pytest.raises(CheckpointError, match="model.gguf holds a nemotron_h model"):
        load(tmp_path, JambaForCausalLM)
    with pytest.raises(ValueError, match="cannot be loaded with `quantization_config`"):
        load(tmp_path, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    whole = (path := tmp_path / "model.gguf").read_bytes()
    for content in (*(whole[:size] for size in (0, 10, 300, 2000, 7000, -40)), b"<html>" * 9):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match="model.gguf .* is cut short, or is not a GGUF file"):
            load(tmp_path)
    write_file(path, "llama", {"llama.block_count": 3}, {})
    assert AutoConfig.from_pretrained(tmp_path, **FILE).num_hidden_layers == 3  # transformers still reads its own
    with pytest.raises(CheckpointError, match="model.gguf holds a model of the architecture 'llama'"):
        load(tmp_path, JambaForCausalLM)


def test_the_header_is_what_the_package_reads(tmp_path):
    write_gguf(tmp_path, "nemotron_h", keys=byte_level()[1])
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    metadata = read_header(tmp_path / "model.gguf")[0]
    assert metadata == {key: pytest.approx(field.contents()) for key, field in fields.items()}
    assert metadata["nemotron_h.attention.layer_norm_rms_epsilon"] == 1e-5


def same_tokenizer(folder, encode):
    """Checks the file's tokenizer and its save, and returns it."""
    tokenizer = AutoTokenizer.from_pretrained(folder, **FILE)
    AutoConfig.from_pretrained(folder, **FILE).save_pretrained(folder / "saved")
    tokenizer.save_pretrained(folder / "saved")
    for each in (tokenizer, AutoTokenizer.from_pretrained(folder / "saved")):
        assert each(TEXTS).input_ids == list(map(encode, TEXTS))
        assert [each.decode(each.encode(text, add_special_tokens=False)) for text in TEXTS[:-1]] == TEXTS[:-1]
    return tokenizer


@pytest.mark.parametrize(("case", "split"), [("nemotron_h", ()), ("kimi_linear", (PATTERN, "kimi-k2"))])
def test_byte_level_tokenizers_and_a_pipeline(case, split, tmp_path):
    backend, keys = byte_level(*split)
    write_gguf(tmp_path, case, keys=keys)
    tokenizer = same_tokenizer(tmp_path, lambda text: backend.encode(text).ids)
    assert tokenizer.decode(tokenizer.encode(TEXTS[-1]), skip_special_tokens=True) == "a<think>b c"
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "user: a</s>\n"
    pipe = pipeline("text-generation", str(tmp_path), model_kwargs=dict(FILE), device="cpu")
    assert pipe.model.generation_config.eos_token_id == [2, 3]
    assert pipe([{"role": "user", "content": "a"}], max_new_tokens=2)[0]["generated_text"][-1]["role"] == "assistant"
    write_gguf(tmp_path, case, keys={**keys, "tokenizer.ggml.pre": "qwen2"})
    with pytest.raises(CheckpointError, match="`tokenizer.ggml.pre` is 'qwen2'"):
        AutoTokenizer.from_pretrained(tmp_path, **FILE)


@pytest.mark.parametrize("scored", [False, True])
def test_jambas_merges_follow_the_scores_or_else_the_ids(scored, tmp_path):
    merges = [("a", "b"), ("a", "a"), ("▁", "▁"), ("▁", "A"), ("a", "ab"), ("aa", "b")]
    pieces = list(dict.fromkeys(map("".join, merges)))[:: -1 if scored else 1]
    tokens = ["<|unk|>", "<|startoftext|>", "<|im_end|>", "<think>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*pieces, *"▁abA"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_special_tokens(tokens[:4])
    keys = {
        "model": "llama", "tokens": tokens, "token_type": [2, 3, 1, 1] + [6] * 256 + [1] * 9, "bos_token_id": 1,
        "scores": [float(i - 1000 if scored else -1000) for i in range(len(tokens))], "add_space_prefix": False,
    }  # fmt: skip
    write_gguf(tmp_path, "jamba", keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    same_tokenizer(tmp_path, lambda text: [1, *backend.encode(text).ids])


def test_plamos_tokenizer(tmp_path):
    rows, kinds = write_plamo(tmp_path / "source"), {"NORMAL": 1, "CONTROL": 3, "BYTE": 6}
    keys = {
        "model": "plamo2", "tokens": [row[0] for row in rows], "scores": [row[1] for row in rows],
        "token_type": [kinds[row[2]] for row in rows], "bos_token_id": 1, "eos_token_id": 2, "eot_token_id": 4,
        "add_bos_token": True,
    }  # fmt: skip
    write_gguf(tmp_path, "plamo2", keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    same_tokenizer(tmp_path, Plamo2Tokenizer.from_pretrained(tmp_path / "source").encode)
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["eos_token_id"] == [2, 4]


@pytest.mark.once
@pytest.mark.parametrize("run", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_verify_takes_a_file_and_runs_it_with_an_exports_code(run, tmp_path, capsys):
    write_gguf(tmp_path, "nemotron_h-moe", keys=byte_level()[1])
    arguments = ["verify", str(tmp_path / "model.gguf"), *["--headers-only"] * (not run)]
    main(arguments)
    printed = capsys.readouterr().out
    assert "in F32, Q5_0" in printed and ("run: generated" in printed) == run and printed.endswith("ok\n")
    write_gguf(tmp_path, "nemotron_h-moe", keys=byte_level()[1], edit=lambda tensors: tensors.pop("blk.0.ssm_d"))
    with pytest.raises(SystemExit, match="model.gguf lacks the tensor"):
        main(arguments)


@pytest.mark.once
def test_trl_trains_a_lora(tmp_path):
    from ..tuning.test_trl import SETTINGS, SFTConfig, SFTTrainer, logged, run

    loss = write_gguf(tmp_path, "jamba-tied")(IDS, labels=IDS).loss.item()
    settings = SFTConfig(tmp_path / "run", **SETTINGS, max_steps=2, learning_rate=1e-2, router_aux_loss_coef=None)
    lora = LoraConfig(target_modules=["in_proj"], task_type="CAUSAL_LM")
    trainer = run(SFTTrainer, load(tmp_path), settings, [{"input_ids": row} for row in IDS.tolist()], peft_config=lora)
    first, second = logged(trainer)
    assert second < first == pytest.approx(loss, abs=1e-3) and gguf_layers(trainer.model)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_device_map(place, tmp_path):
    want, places = write_gguf(tmp_path, "nemotron_h"), {"backbone": place, "lm_head": "cpu"}
    same(model := load(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"), want)
    assert gguf_layers(model)


@pytest.mark.once
def test_the_docs_snippet_and_the_chat(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_gguf(tmp_path / "my-folder", "nemotron_h", keys=byte_level()[1])
    assert gguf_layers(run_python("".join(snippets(page("docs/gguf.md"), "python")))["model"])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    main(["chat", "my-folder/model.gguf", "--drafter", "my-folder/model.gguf", "--max-tokens", "3", "--device", "cpu"])
    assert "tokens in" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="absent.gguf is no folder and no GGUF file"):
        main(["serve", "absent.gguf"])
