"""The examples run as their docstrings say, on tiny models."""

import re
import socket
import sys

import pytest
from peft import PeftModel

from tests.cli.processes import LOCAL, TORCHRUN, finish, in_scratch_on_cpu  # noqa: F401
from tests.parallel.encoders import tiny_encoder
from tests.paths import ROOT
from tests.reference import load_plain

pytestmark = pytest.mark.slow
TWO_RANKS = [*TORCHRUN, *LOCAL, "--nproc-per-node=2"]
FSDP_CONFIG = """
distributed_type: FSDP
num_processes: 2
main_process_port: 0
mixed_precision: 'no'
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_activation_checkpointing: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_offload_params: false
"""


def losses_of(launcher, example, *arguments, key="loss"):
    done = finish(*launcher, ROOT / "examples" / example, *arguments)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "run eagerly" not in done.stderr
    return [float(loss) for loss in re.findall(rf"'{key}': '?([\d.e-]+)", done.stdout)]


def falls(losses):
    return len(losses) > 3 and sum(losses[-2:]) < 0.95 * sum(losses[:2])


def test_sft_on_sharegpt_rows_with_packing_and_compilation(saved, tmp_path):
    flags = ["--output_dir", tmp_path, "--max_steps", "8", "--learning_rate", "1e-2"]
    assert falls(losses_of(TWO_RANKS, "sft_sharegpt.py", saved("mixtral"), *flags))
    load_plain(tmp_path)


def test_sft_with_lora_on_a_dense_model_under_an_fsdp2_config_file(saved, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "fsdp.yaml").write_text(FSDP_CONFIG.replace("port: 0", f"port: {port}"))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "fsdp.yaml"]
    flags = ["--output_dir", tmp_path / "out", "--learning_rate", "3e-2"]
    assert falls(losses_of(launcher, "sft_lora.py", saved("dense"), *flags, "--num_train_epochs", "1"))
    PeftModel.from_pretrained(load_plain(saved("dense")), tmp_path / "out")


def test_the_accelerate_loop(saved, tmp_path):
    losses = losses_of(TWO_RANKS, "accelerate_loop.py", saved("mixtral"), tmp_path)
    assert (len(losses), losses[-1] < losses[0]) == (6, True)
    load_plain(tmp_path)


def test_the_projector_and_the_adapters_learn(saved, tmp_path):
    tiny_encoder().save_pretrained(tmp_path / "encoder")
    flags = ["--encoder", tmp_path / "encoder", "--layers", "2", "--output_dir", tmp_path / "out"]
    assert falls(losses_of(TWO_RANKS, "vision.py", saved("mixtral"), *flags))


def test_dpo_learns_the_preference(saved, tmp_path):
    flags = ["--output_dir", tmp_path, "--max_steps", "6", "--learning_rate", "1e-2"]
    assert falls(losses_of(TWO_RANKS, "dpo.py", saved("mixtral"), *flags))
    load_plain(tmp_path)


def test_kto_learns_the_labels(saved, tmp_path):
    flags = ["--output_dir", tmp_path, "--max_steps", "8", "--learning_rate", "3e-2"]
    assert falls(losses_of(TWO_RANKS, "kto.py", saved("mixtral"), *flags))
    PeftModel.from_pretrained(load_plain(saved("mixtral")), tmp_path)


def test_grpo_raises_the_reward(saved, tmp_path):
    flags = ["--output_dir", tmp_path, "--max_steps", "30", "--learning_rate", "2e-2"]
    flags += ["--per_device_train_batch_size", "32", "--lr_scheduler_type", "constant"]
    rewards = losses_of(TWO_RANKS, "grpo.py", saved("mixtral"), *flags, key="reward")
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5]) > 0
    PeftModel.from_pretrained(load_plain(saved("mixtral")), tmp_path)


def test_distillation_nears_the_teacher(saved, tmp_path):
    flags = ["--output_dir", tmp_path, "--learning_rate", "2e-2"]
    assert falls(losses_of(TWO_RANKS, "distillation.py", saved("mixtral"), saved("qwen3"), *flags))
    PeftModel.from_pretrained(load_plain(saved("mixtral")), tmp_path)
