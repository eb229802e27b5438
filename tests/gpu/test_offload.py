"""Quantized experts on the CUDA path, and offloading: the same gradients, in less of the card's memory."""

import gc
import itertools
from types import SimpleNamespace
from unittest import mock

import estimates
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode

from moe_kernels import streaming
from moe_parallel import AdamW, Layout, UsageError, causal_lm_loss, iter_hf_weights, load_model
from moe_parallel.distributed import host_memory
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.distributed.shards import local
from moe_parallel.export.weights import WeightsForm
from moe_parallel.integrations import generation
from moe_parallel.options.run import Options
from moe_parallel.parallel import offload
from moe_parallel.parallel.compile import compiler_of
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.train import expert_balancer
from moe_parallel.train.run import run
from tests.gpu.jobs import FP32, options_for, train_and_resume
from tests.gpu.settings import BF16_TOLERANCE, FP32_TOLERANCE, FULL, NONE, SELECTIVE, ranks_for
from tests.lora.stock import EXPERTS, in_stock_layout
from tests.marks import slow
from tests.parallel.layouts import WIDTH, table_id
from tests.ranks import gpus_up_to, on_gpus, on_simulated_gpus
from tests.reference import assert_same_steps
from tests.simulated_gpu.card import Card
from tests.steps import our_steps
from tests.train.resuming import history, weights

NO_TRITON = Card(triton=False)
BOTH = {"offload": ("experts", "activations")}
TRITON = {"experts_backend": "triton"}


def train(job, layout, **options):
    mock.patch.object(offload, "LEAST_BYTES", 64).start()
    model = job.load(layout, **{"experts_backend": "grouped_mm"} | options)
    steps = in_stock_layout(our_steps(model))
    compiler = compiler_of(model)
    assert not (compiler and compiler.failure)
    return steps, dict(iter_hf_weights(model, rank0_only=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "layout", "kind", "options"),
    [
        (2, Layout(), "to nf4", BOTH | SELECTIVE),
        slow(1, Layout(), "gpt-oss", BOTH | NONE),
        slow(2, Layout(**WIDTH), "compressed nvfp4", BOTH | FULL),
        slow(2, Layout(expert=1), "fp8", BOTH),
        slow(2, Layout(expert=1), "fp8", {}),
        slow(4, Layout(expert=2, tensor=2), "gpt-oss", BOTH | {"quantize_experts": "none"}),
        slow(2, Layout(context=2), "compressed int4", BOTH),
        *(slow(1, Layout(), kind, TRITON) for kind in ("gpt-oss", "fp8", "modelopt", "bitsandbytes nf4", "to fp8")),
    ],
    ids=table_id,
)
def test_the_gradients_and_the_weights_are_those_of_peft_on_the_twin(quantized_case, ranks, layout, kind, options):
    job, expected = quantized_case(kind)
    results = on_gpus(ranks_for(layout, ranks), train, job, layout, **options)
    for steps, _ in results:
        assert_same_steps(steps, expected, FP32_TOLERANCE)
    twin = HFWeights(Repo(job.twin))
    torch.testing.assert_close(results[0][1], {key: twin.read(key) for key in twin.files})


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [BOTH | {"torch_compile": True}, {"offload": "experts", "fsdp_mode": "graph"}], ids=str
)
def test_compiled_layers_take_offloaded_experts(quantized_case, options):
    """In bf16, since attention in fp32 cannot be compiled on a GPU."""
    job, expected = quantized_case("compressed int4")
    for steps, _ in on_gpus(gpus_up_to(2), train, job, Layout(), dtype=torch.bfloat16, **options):
        assert_same_steps(steps[:1], expected[:1], 2 * BF16_TOLERANCE)


def kept_beside_a_freed_weight():
    """FSDP2 frees a unit's weight within a layer, and the next tensor gets its address."""
    forward = offload._Forward(torch.cuda.Stream(join_process_group()))
    weight = torch.ones(2**15, device="cuda")
    # The host's allocator reuses an address only by chance, so all storages report one.
    with mock.patch.object(torch.UntypedStorage, "data_ptr", lambda storage: 512):
        kept = [forward.keep(weight)]
        weight.untyped_storage().resize_(0)
        kept.append(forward.keep(torch.full_like(weight, 2)))
    forward.begin_layer(torch.nn.Module())
    return [each.get().sum().item() for each in kept[1:]]


def test_a_freed_weight_is_not_taken_for_the_activation_at_its_address():
    assert on_simulated_gpus(NO_TRITON, 1, kept_beside_a_freed_weight) == [[2.0**16]]


class Copies(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and args[0].dtype == torch.uint8 and args[0].device != args[1].device:
            self.events.append("in" if args[0].is_cuda else "out")
        elif str(func).startswith("moe_kernels.expert_mlp"):
            result = func(*args, **kwargs or {})
            self.events.append("experts")
            return result
        return func(*args, **kwargs or {})


def order_of_the_streams(folder):
    """The simulated GPU has no races, so this notes the waits that keep them from a real one."""
    events, ids = [], torch.randint(2, 200, (1, 64))

    class Stream(torch.cuda.Stream):
        def wait_stream(self, other):
            events.append("side waits")

        def record_event(self):
            events.append("record")
            return SimpleNamespace(wait=lambda stream: events.append("main waits"))

    mock.patch.object(torch.cuda, "Stream", Stream).start()
    mock.patch.object(offload, "LEAST_BYTES", 64).start()
    model = load_model(folder, dtype=torch.float32, offload="activations", **NONE)
    with Copies(events):
        causal_lm_loss(model, {"input_ids": ids, "labels": ids})[0].backward()
    of_activations, host = (
        [key for key, _ in itertools.groupby(events)],
        [[torch.ones(4, dtype=torch.uint8)] for _ in range(3)],
    )
    events.clear()
    with Copies(events):
        stream = streaming.WeightStream(host, join_process_group())
        for layer in (0, 2):
            stream.fetch(layer, streaming.FORWARD)
    return " ".join(of_activations), " ".join(events)


def test_every_copy_waits_for_its_memory_and_every_use_for_its_copy(saved):
    [(activations, experts)] = on_simulated_gpus(
        NO_TRITON, 1, order_of_the_streams, saved("mixtral", num_hidden_layers=3)
    )
    send, fetch = "side waits out record", "side waits in record"
    # A layer's copy has the next layer's work to hide behind, in both directions.
    forward = f"experts main waits {send} experts main waits {send} experts main waits"
    assert f"{forward} {fetch} experts main waits {fetch} experts main waits" in activations
    # Out of turn, the unused copy of layer 1 is waited for before its memory is given up.
    assert experts == f"{fetch} {fetch} main waits main waits main waits {fetch} main waits"


def bytes_on_the_card(folder, offloaded):
    """Of the weights, of what a forward keeps, and of the optimizer's state."""
    gc.collect()
    start, ids = torch.cuda.memory_allocated(), torch.randint(2, 200, (1, 256))
    of_model = [name for name in offloaded if name != "optimizer"]
    config = LoraConfig(r=8, target_parameters=EXPERTS, target_modules=["q_proj"])
    model = load_model(folder, dtype=torch.float32, peft_config=config, offload=of_model, **SELECTIVE)
    optimizer = AdamW(model.parameters(), offload="optimizer" in offloaded)
    causal_lm_loss(model, {"input_ids": ids, "labels": ids})[0].backward()
    before_step = torch.cuda.memory_allocated()
    optimizer.step()
    before_forward = torch.cuda.memory_allocated()
    with mock.patch.object(
        streaming.WeightStream, "_start", autospec=True, side_effect=streaming.WeightStream._start
    ) as copies:
        loss = causal_lm_loss(model, {"input_ids": ids, "labels": ids})[0]
        kept = torch.cuda.memory_allocated() - before_forward
        loss.backward()
    del loss
    assert torch.cuda.memory_allocated() == before_forward
    order = [call.args[1] for call in copies.call_args_list]
    return {"weights": before_step - start, "kept": kept, "state": before_forward - before_step, "copies": order}


def with_and_without_offloading(folder):
    mock.patch.object(offload, "LEAST_BYTES", 2**12).start()
    return [bytes_on_the_card(folder, names) for names in ((), ("experts", "activations", "optimizer"))]


def test_the_card_holds_two_layers_of_what_is_offloaded_and_each_comes_a_layer_ahead(saved):
    folder = saved("mixtral", num_hidden_layers=8, hidden_size=64, intermediate_size=256)
    plain, lean = on_simulated_gpus(NO_TRITON, 1, with_and_without_offloading, folder)[0]
    assert lean["weights"] < 0.5 * plain["weights"]
    assert lean["kept"] < 0.25 * plain["kept"]
    assert lean["state"] == 0 < plain["state"]
    # The first two are still there from the last backward, and the last two stay for the next.
    assert lean["copies"] == [2, 3, 4, 5, 6, 7, 5, 4, 3, 2, 1, 0]


def with_little_host_memory(folder):
    config = LoraConfig(target_parameters=EXPERTS)
    with mock.patch.object(host_memory, "free_memory", return_value=2**12):
        for kind in ("experts", "activations"):
            with pytest.raises(UsageError, match=f"of host memory on node 0 .{kind}"):
                load_model(folder, peft_config=config, offload=kind, max_tokens=512)
    model = load_model(folder, peft_config=config, offload="experts")
    with (
        mock.patch.object(host_memory, "free_memory", return_value=2**12),
        pytest.raises(UsageError, match="host memory"),
    ):
        AdamW(model.parameters(), offload=True)
    trained = sum(2 * local(parameter).nbytes for parameter in model.parameters() if parameter.requires_grad)
    with mock.patch.object(host_memory, "free_memory", return_value=2 * trained / 0.89):  # for two ranks
        AdamW(model.parameters(), offload=True)
    ids, unplanned = torch.randint(2, 200, (1, 16)), load_model(folder, offload="activations")
    mock.patch.object(offload, "LEAST_BYTES", 64).start()
    with mock.patch.object(offload, "free_memory", return_value=2**20), pytest.raises(UsageError, match="has left"):
        causal_lm_loss(unplanned, {"input_ids": ids, "labels": ids})
    assert len(torch.cuda.cudart().pinned) == 4
    del model
    gc.collect()
    return torch.cuda.cudart().pinned


def test_the_hosts_memory_is_checked_first_and_unpinned_at_last(saved):
    assert on_simulated_gpus(NO_TRITON, 2, with_little_host_memory, saved("mixtral")) == [{}, {}]


def offloaded_and_not(options):
    mock.patch.object(offload, "LEAST_BYTES", 64).start()
    mock.patch.object(expert_balancer, "_LEAST_CHOICES", 1).start()
    mock.patch.object(expert_balancer, "_LEAST_GAIN", 0).start()
    train_and_resume(options)
    run(options.changed(offload=None, output_dir=f"{options.output.output_dir}3"), join_process_group())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("is_adapted", "changes", "tolerance"),
    [
        slow(True, FP32 | {"quantize_experts": "nf4", "offload": ("experts", "activations", "optimizer")}, 1e-4),
        slow(False, FP32 | {"offload": ("optimizer", "activations"), "optim": "adamw_8bit"}, 1e-2),
        slow(True, {"lora_dtype": "bfloat16", "offload": ("experts", "optimizer"), "optim": "adamw_8bit"}, 0.1),
    ],
    ids=str,
)
def test_an_offloaded_run_resumes_exactly_and_is_the_run_on_the_card(
    quantized_case, tmp_path, is_adapted, changes, tolerance
):
    job = quantized_case("to nf4")[0]
    options = options_for((job.release, job.adapter if is_adapted else None, True), tmp_path, **changes)
    on_gpus(gpus_up_to(2), offloaded_and_not, options)
    straight, resumed, on_the_card = (tmp_path / name for name in ("out", "out2", "out3"))
    assert history(resumed) == history(straight)
    torch.testing.assert_close(weights(resumed), weights(straight), rtol=0, atol=0)
    torch.testing.assert_close(history(straight), history(on_the_card), rtol=tolerance, atol=0)


def estimated_and_counted(options):
    mock.patch.object(offload, "LEAST_BYTES", 2**12).start()
    return estimates.measure(options, join_process_group(), counts_sent=False)["peak"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"quantize_experts": "nf4", "lora_dtype": "bfloat16"},
        {"quantize_experts": "fp8", "offload": ("experts",)},
        {"offload": ("experts", "activations", "optimizer")},
        {"use_lora": "none", "optim": "adamw_8bit"},
    ],
    ids=str,
)
def test_the_estimate_knows_what_is_quantized_and_offloaded(saved, changes):
    folder = saved("mixtral", num_hidden_layers=8, hidden_size=256, intermediate_size=512, num_local_experts=8)
    options = Options.of(model_name_or_path=folder, max_seq_length=256, **{"use_lora": "all"} | changes)
    estimated, counted = on_simulated_gpus(NO_TRITON, 1, estimated_and_counted, options)[0]
    assert estimated / counted == pytest.approx(1, abs=0.15)


def weights_for_a_server(job):
    model, seen, addmm = job.load(Layout(), experts_backend="grouped_mm"), set(), torch.addmm
    expected = dict(iter_hf_weights(model, merge_lora=True, rank0_only=True))
    with mock.patch.object(torch, "addmm", lambda *args, **kw: seen.add(args[0].device.type) or addmm(*args, **kw)):
        found = dict(generation._whole_weights(model, WeightsForm(), only_rank_zero_sends=True))
    if dist.get_rank() == 0:
        assert seen == {tensor.device.type for tensor in found.values()} == {"cuda"}
        torch.testing.assert_close({key: tensor.cpu() for key, tensor in found.items()}, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["to nf4", slow("gpt-oss")])
def test_the_weights_for_a_server_are_dequantized_and_merged_on_the_device(quantized_case, kind):
    on_gpus(gpus_up_to(2), weights_for_a_server, quantized_case(kind)[0])
