"""Checkpointing in chunks, and offloading. A chunk has 8 tokens here."""

import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trl.models import get_act_offloading_ctx_manager
from trl.models.activation_offloading import logger as trls_logger

from benchmarks import models, work
from hub_upload.quantize import quantize
from modeling.layers import checkpointing
from modeling.ops import offload
from modeling.ops.loss import entry as loss_entry
from tests.loading.checkpoints import load
from tests.ops.compare import DEVICE
from tests.snippets import ROOT
from tests.tiny import TINY, random_ids, tiny_model, using

from . import long_worker
from .helpers import assert_same, each_family, each_model, gradients, trained

CHUNK, TIME = 8, 25
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """The tokens a row of each checkpoint that ran, in the forward or the backward pass."""
    lengths, run = [], checkpointing._new_outputs
    monkeypatch.setattr(checkpointing, "CHUNK_BYTES", 0)
    monkeypatch.setattr(checkpointing, "MIN_CHUNK", CHUNK)
    monkeypatch.setattr(checkpointing, "_new_outputs", lambda *args: lengths.append(args[4].shape[1]) or run(*args))
    return lengths


def inputs(layout):
    """Documents and padding begin at a chunk's edge, beside it, and within a convolution's reach of it."""
    ids, mask = random_ids(3, TIME), torch.ones(3, TIME, dtype=torch.long)
    found = {"input_ids": ids}
    if "packed" in layout:
        sizes = [(8, 1, 14, 2), (6, 1, 10, 7, 1), (TIME,)]
        found["position_ids"] = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in sizes])
    if "padded" in layout:
        mask[0, 16:] = mask[1, :3] = mask[1, 11:13] = mask[2, 7:] = 0
        found["attention_mask"] = mask
    return {**found, "labels": ids.masked_fill(mask == 0, -100)}


def results(model, batch):
    output = model.train()(**{key: value.to(model.device) for key, value in batch.items()})
    return output.loss.detach(), output.hidden_states, gradients(model, output.loss)


def check(model, batch, tolerance=3e-5, **options):
    expected = results(model, batch)
    model.gradient_checkpointing_enable(**options)
    assert_same(results(model, batch), expected, tolerance)


@each_model
@pytest.mark.parametrize("layout", ["plain", "padded", "packed", "packed and padded"])
def test_chunked_gradients_equal_whole_ones(name, layout, chunks):
    check(tiny_model(name, output_hidden_states=True, **ROUTED), inputs(layout))
    assert set(chunks) == {CHUNK, 1, TIME}


@pytest.mark.once
@pytest.mark.parametrize("name", ["jamba", "nemotron_h", "plamo2"])
def test_tritons_scans_and_convolutions_carry_the_gradients(name, chunks, spy):
    from modeling.ops.conv import kernels as conv
    from modeling.ops.scan import kernels as scan
    from modeling.ops.ssd import kernels as ssd

    two_layers = {"hybrid_override_pattern": "M*"} if name == "nemotron_h" else {"num_hidden_layers": 2}
    changes = {"jamba": {"num_experts": 1, "mamba_d_state": 4}, "plamo2": {"full_attention_idx": []}}.get(name, {})
    model, batch = tiny_model(name, **two_layers, **changes).to(DEVICE), inputs("packed and padded")
    batch = {key: value[:2, :19] for key, value in batch.items()}
    with using("reference"):
        expected = results(model, batch)
    model.gradient_checkpointing_enable()
    called = spy((conv, "conv_triton"), (scan, "scan_triton") if name == "jamba" else (ssd, "ssd_triton"))
    with using("triton"):
        assert_same(results(model, batch), expected, 1e-4)
    assert len(called) == 2 * 2 * 3  # each kernel twice on each chunk


@each_family
def test_trainer_trains_an_adapter_in_chunks_under_reentrant_checkpointing(name, chunks, tmp_path):
    def adapted():
        torch.manual_seed(0)
        return get_peft_model(tiny_model(name), LoraConfig(target_modules="all-linear", init_lora_weights=False))

    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    assert_same(trained(adapted(), tmp_path, max_steps=1, **options), trained(adapted(), tmp_path, max_steps=1))
    assert CHUNK in chunks


@pytest.mark.once
def test_an_adapter_on_quantised_weights_trains_in_chunks(chunks, tmp_path):
    tiny_model("nemotron_h-moe").save_pretrained(tmp_path / "full")
    quantize(str(tmp_path / "full"), tmp_path / "small", "nvfp4")
    options = LoraConfig(target_modules=["in_proj", "up_proj", "down_proj"], init_lora_weights=False)
    check(get_peft_model(load(tmp_path / "small"), options), inputs("packed"))
    assert CHUNK in chunks


def test_a_weights_gradient_is_finished_once_as_ddp_needs():
    model, finished = tiny_model("jamba"), []
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.model.layers[0].mamba.D.register_post_accumulate_grad_hook(finished.append)
    results(model, inputs("plain"))
    assert len(finished) == 1


@each_family
def test_a_hook_on_a_layer_sees_the_whole_sample_once(name, chunks):
    """FSDP's hooks are of this kind."""
    model, seen = tiny_model(name, **ROUTED), []
    for layer in model.base_model.blocks:
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    check(model, inputs("packed and padded"))
    assert seen == [TIME] * 2 * len(model.base_model.blocks) and CHUNK in chunks


def test_a_hook_inside_a_layer_sees_the_whole_sample_and_the_cost_is_named(said):
    model, seen = tiny_model("jamba"), []
    model.model.layers[0].mamba.in_proj.register_forward_hook(lambda *args: seen.append(args[2].shape[1]))
    check(model, inputs("plain"))
    assert set(seen) == {TIME} and said("reads a long sample whole") == 1


def test_a_short_sample_and_a_layer_without_a_checkpoint_run_whole(chunks):
    check(tiny_model("jamba"), {key: value[:, :CHUNK] for key, value in inputs("plain").items()})
    assert not chunks
    check(tiny_model("jamba"), inputs("plain"), every_n_layers=3)
    assert sorted(chunks) == [1] * 2 + [CHUNK] * 6


def test_the_last_positions_alone_give_the_same_gradients(chunks):
    """GRPO asks for these, and Phi's later layers then run on them alone."""
    model, ids = tiny_model("phi4flash").train(), random_ids(2, TIME)
    expected = gradients(model, model(ids, logits_to_keep=11).logits.square().mean())
    model.gradient_checkpointing_enable()
    assert_same(gradients(model, model(ids, logits_to_keep=11).logits.square().mean()), expected)
    assert 11 - CHUNK in chunks


def test_the_drafting_head_trains_in_chunks():
    check(tiny_model("puzzle", mtp_loss_coef=0.5), inputs("packed"))


def test_dropout_repeats_its_masks_in_the_backward_pass():
    """A step along the gradient then changes the loss of the same masks by the gradient's square."""
    model, batch = tiny_model("phi4flash", resid_pdrop=0.3).double().train(), inputs("plain")
    model.gradient_checkpointing_enable()

    def loss():
        torch.manual_seed(0)
        return model(**batch).loss

    found = gradients(model, before := loss())
    torch.optim.SGD(model.parameters(), lr=1e-7).step()
    square = sum(gradient.square().sum().item() for gradient in found.values())
    assert (before - loss()).item() == pytest.approx(1e-7 * square, rel=1e-3)


@pytest.mark.once
@pytest.mark.parametrize(("name", "options", "losses"), [("nemotron_h", {}, 1), ("puzzle", {"mtp_loss_coef": 0.5}, 3)])
def test_a_head_with_an_adapter_is_called_on_chunks(name, options, losses, monkeypatch):
    model = get_peft_model(tiny_model(name, **options), LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    batch, size = inputs("padded"), model.config.vocab_size
    whole = model.train()(**batch, skip_logits=False).loss
    monkeypatch.setattr(loss_entry, "KERNEL_CHUNK", 2 * 16 * size)
    monkeypatch.setattr(
        inner := model.get_base_model(), "logits", lambda x, f=inner.logits: rows.append(len(x)) or f(x)
    )
    rows = []
    output = model(**batch)
    assert_same((output.loss, gradients(model, output.loss)), (whole, gradients(model, whole)))
    assert output.logits is None and max(rows) == 16 and sum(rows) == losses * 2 * 3 * TIME


class Memory(TorchDispatchMode):
    """`peak` is the most bytes that the results of operations held at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage.data_ptr() not in given and storage.nbytes() > 2**11:
                self.alive = {key: size for key, size in self.alive.items() if not key.expired()}
                self.alive[StorageWeakRef(storage)] = storage.nbytes()
                self.peak = max(self.peak, sum(self.alive.values()))
        return result


class PretendStream:
    """A `CopyStream` whose host memory is NumPy's. A copy to the device arrives only when it is waited for."""

    def __init__(self):
        self.events, self.queued, self.hosts = [], [], weakref.WeakValueDictionary()

    def to_host(self, tensor):
        self.hosts[len(self.events)] = host = tensor.numpy().copy()
        self.events.append("to host")
        return host

    def to_device(self, host):
        self.queued.append((tensor := torch.full_like(torch.from_numpy(host), torch.nan), host))
        self.events.append("to device")
        return tensor

    def mark(self):
        queued, self.queued = self.queued, []
        return queued

    def wait_for(self, queued):
        self.events.append("wait")
        while queued:
            tensor, host = queued.pop()
            tensor.numpy()[...] = host


@pytest.fixture
def stream(monkeypatch):
    pretended = PretendStream()
    monkeypatch.setattr(offload, "copy_stream", lambda device: pretended)
    return pretended


@each_model
@pytest.mark.parametrize("chunk", [CHUNK, TIME])
def test_offloading_changes_nothing_and_frees_the_host(name, chunk, stream, monkeypatch):
    monkeypatch.setattr(checkpointing, "MIN_CHUNK", chunk)
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": name == "jamba"}}
    check(tiny_model(name), inputs("packed and padded"), offload=True, **options)
    assert stream.events.count("to host") == stream.events.count("to device") > 0 and not stream.hosts


def test_each_checkpoints_inputs_are_fetched_during_the_one_after_and_again_for_a_retained_graph(stream):
    model = tiny_model("nemotron_h", hybrid_override_pattern="-*").train()
    model.gradient_checkpointing_enable(offload=True)
    loss = model(**inputs("plain")).loss
    first = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
    assert stream.events == ["to host"] * 5 + ["to device"] + ["to device", "wait"] * 4 + ["wait"]
    assert_same(torch.autograd.grad(loss, model.parameters()), first, 0)


def test_trainer_offloads(stream, tmp_path):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"offload": True}}
    assert_same(trained(tiny_model("jamba"), tmp_path, **options), trained(tiny_model("jamba"), tmp_path))
    assert "to device" in stream.events


def trls_offloading(monkeypatch, model, **options):
    """The CPU stands in for TRL's accelerator, with mock streams. TRL copies tensors and restores their strides."""
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    with (
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")),
        mock.patch("torch.get_device_module"),
    ):
        return get_act_offloading_ctx_manager(model, use_pin_memory=False, min_offload_size=1, **options)


@each_family
@pytest.mark.parametrize(("rows", "layout"), [(1, "plain"), (3, "packed"), (3, "packed and padded")])
def test_trls_offloading_gets_every_chunk_and_changes_nothing(name, rows, layout, monkeypatch):
    model, batch = tiny_model(name), {key: value[:rows] for key, value in inputs(layout).items()}
    expected = results(model, batch)
    model.gradient_checkpointing_enable()
    offloading = trls_offloading(monkeypatch, model)
    with offloading:
        output = model(**batch)
        copies = [tuple(tensor.shape) for tensor, copied, *_ in offloading.tracker.values() if copied]
        assert_same((output.loss.detach(), output.hidden_states, gradients(model, output.loss)), expected)
        assert not offloading.tracker
    chunked = len(model.base_model.blocks) - (name == "nemotron_h-moe")  # Its attention layer has no MLP to divide.
    assert copies.count((rows, CHUNK, model.config.hidden_size)) == 3 * chunked


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", ["phi4flash", "jamba", "nemotron_h", "kimi_linear", "plamo2"])
def test_a_longer_sample_adds_only_a_few_residual_streams_to_the_peak(name, stream, monkeypatch):
    """The MLPs are 32 times as wide as the residual stream, or more."""
    monkeypatch.setattr(loss_entry, "TORCH_CHUNK", 2**12)
    wide = {"intermediate_size": 2048, "moe_intermediate_size": 1024}
    model = tiny_model(name, **wide).requires_grad_(False).train()
    model.gradient_checkpointing_enable(offload=True)

    def peak(time, chunk):
        monkeypatch.setattr(checkpointing, "MIN_CHUNK", chunk)
        with Memory() as memory:
            model(ids := random_ids(1, time), labels=ids).loss.backward()
        return memory.peak / (4 * model.config.hidden_size)

    short = peak(128, 64)
    assert (peak(256, 64) - short) / 128 < 32 < (peak(256, 256) - short) / 128


@pytest.mark.once
def test_the_benchmark_times_a_whole_context_with_offloading(stream, chunks, monkeypatch):
    keys = {**TINY["nemotron_h"], "vocab_size": 2048, "max_position_embeddings": 20}
    monkeypatch.setitem(models.SHAPES, "tiny", keys)
    for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: 2**30)
    row = work.WORK["train_long"](model := models.build("tiny@lora", "cpu").float(), False)  # float32 for NumPy
    assert (row["tokens"], row["peak_gib"]) == (20, 1) and row["tokens_a_second"] > 0
    assert set(chunks) == {CHUNK, 4, 20} and "to device" in stream.events
    assert not model.is_gradient_checkpointing and not model.training
    stream.events.clear()
    offloading = trls_offloading(monkeypatch, model, warn_if_no_head=False)
    monkeypatch.setattr("trl.models.get_act_offloading_ctx_manager", lambda *_, **__: offloading)
    trls = work.WORK["train_long_trl"](model, False)
    assert offloading.tensor_id and not stream.events
    trls_logger.warning("TRL warns when pinned memory fills the host. Its logger raises unless accelerate is set up.")
    assert (trls["loss"], trls["gradient_norm"]) == pytest.approx((row["loss"], row["gradient_norm"]))
    model.backbone.layers[0].mixer.in_proj.lora_A["default"].weight.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(AssertionError, match="not finite"):
        work.WORK["train_long"](model, False)


@pytest.mark.slow
def test_processes_with_a_long_and_a_short_sample_stay_in_step_under_fsdp2_ddp_and_tp(tmp_path):
    for name in long_worker.NAMES:
        tiny_model(name).save_pretrained(tmp_path / name)
    command = [sys.executable, "-m", long_worker.__name__, tmp_path]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "2"}
    workers = [
        subprocess.Popen([*command, rank], cwd=ROOT, env={**environment, "RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for name, found in torch.load(tmp_path / "0.pt").items():
        model = tiny_model(name)
        mean = gradients(model, sum(long_worker.loss_of(model, rank) for rank in (0, 1)) / 2)
        assert_same(found, (mean, mean, gradients(model, long_worker.loss_of(model, 1))), 1e-4)


@pytest.mark.slow
@pytest.mark.once
def test_a_compiled_model_runs_in_chunks(chunks, stream):
    model, batch = tiny_model("jamba"), inputs("plain")
    expected = results(model, batch)
    model.gradient_checkpointing_enable(offload=True)
    torch.compiler.reset()
    model.compile(backend="eager")
    assert_same(results(model, batch), expected)
    assert CHUNK in chunks and "to device" in stream.events
