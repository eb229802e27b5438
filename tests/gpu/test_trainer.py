"""transformers' Trainer on the CUDA path."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from moe_parallel import MoeParallelWarning
from moe_parallel.integrations import MoETrainer
from tests import tiny_models
from tests.ranks import gpus_up_to, on_gpus, on_ranks, on_simulated_gpus
from tests.reference import load_plain, make_examples
from tests.simulated_gpu.card import Card

GLOBAL_BATCH = 4
ROWS = [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in make_examples(17) if e.num_targets]


def train(cls, model, out, ranks, **changes):
    # In fp32, auto is Triton, which takes long to compile, and longer to interpret.
    mock.patch("moe_kernels.choice._likely_fastest", return_value="grouped_mm").start()
    settings = {"max_steps": 3, "logging_steps": 1, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "per_device_train_batch_size": GLOBAL_BATCH // ranks}
    arguments, collator = (
        TrainingArguments(str(out), **settings | changes),
        DataCollatorForSeq2Seq(tiny_models.tokenizer()),
    )
    gpus_seen = arguments.n_gpu
    trainer = cls(model, arguments, collator, ROWS)
    assert arguments.n_gpu == gpus_seen  # the caller's stay as they are
    trainer.train()
    trainer.save_model()
    assert not isinstance(trainer.model_wrapped, torch.nn.DataParallel)
    return [[line["loss"], line["grad_norm"]] for line in trainer.state.log_history if "loss" in line]


def stock_steps(folder, out):
    return train(Trainer, load_plain(folder), out, 1, use_cpu=True)


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_trainer_logs_and_saves_what_the_stock_one_does(saved, tmp_path, bf16):
    folder, ranks = saved("mixtral", num_experts_per_tok=4), gpus_up_to(2)
    ours = on_gpus(ranks, train, MoETrainer, folder, tmp_path / "ours", ranks, bf16=bf16)[0]
    [stock] = on_ranks(1, stock_steps, folder, tmp_path / "stock")
    assert len(stock) == 3
    torch.testing.assert_close(ours, stock, rtol=3e-2 if bf16 else 1e-4, atol=0)
    weights = (load_plain(tmp_path / name).state_dict() for name in ("ours", "stock"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-2 if bf16 else 1e-4)


def train_under_plain_python(folder, out):
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    with pytest.warns(MoeParallelWarning, match="sees 2 GPUs.* torchrun --nproc_per_node 2"):
        return train(MoETrainer, folder, out, 1)


def test_a_lone_process_that_sees_several_gpus_trains_on_one_at_its_own_batch_size(saved, tmp_path):
    card = Card(count=2, triton=False)
    [ours] = on_simulated_gpus(card, 1, train_under_plain_python, saved("mixtral"), tmp_path / "ours", end=False)
    [stock] = on_ranks(1, stock_steps, saved("mixtral"), tmp_path / "stock")
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=0)
