"""Sharding a model as the training script does, with no data."""

import dataclasses
from typing import Any

import torch

from moe_parallel.models.wrappers import Model
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.pretrained.repo import PathLike
from moe_parallel.train.model.sharding import shard_for_run
from moe_parallel.train.model.trainable import resolve_run


def shard_by_options(options: Options, folder: PathLike | None, device: torch.device, **sizes: Any) -> Model:
    """Build and shard the model as the training script does, without loading weights.

    `folder` replaces the model that the options name. `sizes` are fields of `ParallelConfig`.
    """
    options = options.changed(model_name_or_path=str(folder)) if folder else options
    return shard_for_run(resolve_run(options), dataclasses.replace(parallel_config(options), **sizes), device)
