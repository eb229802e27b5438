"""Comparing a quantized export's evaluation loss with those of its base and of the trained model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from moe_parallel.apply import parallelize_model
from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.loader import Loader
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local
from moe_parallel.errors import logger
from moe_parallel.export.serving.description import describe_losses
from moe_parallel.loading import load_pretrained
from moe_parallel.models.wrappers import Model
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.train.evaluation import evaluate
from moe_parallel.train.trainer import Trainer


def report_losses(
    trainer: Trainer, loaders: Mapping[str, Loader], spec: ModelSpec, config: ParallelConfig, folder: Path
) -> None:
    """Log the three losses. All ranks call it, and the trainer's model has no weights afterwards.

    The base and the export in `folder` are loaded in turn with `config`, into the memory that the trainer's model has
    released.
    """
    state, advice = trainer.state, "To compare the export with its base model, run moe-parallel eval."
    if state.quantization or "experts" in state.config.offload:
        logger.info(f"The export is not evaluated, because it may need more memory than this run has. {advice}")
        return
    if not all(gather_objects((folder / "config.json").exists())):
        logger.info(f"The export is not evaluated, because not all nodes can read {folder}. {advice}")
        return
    config = dataclasses.replace(config, layout=state.layout, offload=())

    def loss_of(model: Model) -> float:
        loss = evaluate(model, loaders, state.device)["eval_loss"]
        for parameter in model.parameters():  # which the loaders and the hooks would keep alive
            local(parameter).untyped_storage().resize_(0)
        return loss

    def loaded(wanted: ModelSpec) -> Model:
        with raise_on_all_ranks():
            model = build(wanted).requires_grad_(False)
        parallelize_model(model, config, state.device)
        return load_pretrained(model)

    trainer.optimizer.state.clear()
    trained, base = loss_of(trainer.model), dataclasses.replace(spec, adapter=None)
    exported = dataclasses.replace(base, source=Repo(str(folder)), new_tokens=(), num_layers=None)
    logger.info(describe_losses(loss_of(loaded(base)), trained, loss_of(loaded(exported))))
