"""`moe-parallel train`: fine-tune a model on this rank."""

import torch

from moe_parallel.cli.args import Parsed, config_files
from moe_parallel.options.commands import TrainCommand
from moe_parallel.train import run as training


def run(parsed: Parsed[TrainCommand], device: torch.device) -> None:
    training.run(parsed.options.run, device, config_files(parsed.words), parsed.words, parsed.tool_defaults)
