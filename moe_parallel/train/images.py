"""A run on images: its processor, what trains of the tower, and the pixels of its batches."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from moe_parallel.data.batching.loader import Batch
from moe_parallel.data.examples import Example, Examples
from moe_parallel.data.images.processor import Images, stamp_of
from moe_parallel.errors import UsageError, logger
from moe_parallel.models.layers import find_towers, tower_parameters
from moe_parallel.models.vision import (
    find_projectors,
    image_token_of,
    needs_whole_sequences,
    packed_position_ids,
    vision_modules,
)
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.pretrained.processor import processor_signature, read_processor
from moe_parallel.train.options import Options


def images_of(
    options: Options, name: str, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> Images | None:
    """None if the run takes no images."""
    if not options.use_images or (token := image_token_of(config)) is None:
        return None
    return Images(
        read_processor=functools.partial(read_processor, name, config, tokenizer),
        signature=processor_signature(name),
        image_token_id=token,
        folder=options.image_folder and os.path.abspath(options.image_folder),  # noqa: PTH100
        most_pixels=options.max_image_pixels,
        allows_urls=options.allow_image_urls,
    )


def check_images(options: Options, config: PretrainedConfig, sets: Sequence[Examples]) -> None:
    """Each rank calls it, once the data is read. The first of the `sets` is the one that is trained on."""
    stored = [examples.images for examples in sets if examples.images]
    idle = [] if stored else ["image_folder"]
    idle += [] if sets[0].images else ["train_vision", "projector_learning_rate"]
    if given := [name for name in idle if getattr(options, name) != getattr(Options, name)]:
        raise UsageError(f"--{given[0]} is set, but the run trains on no images. Check the data, or leave it out.")
    if not stored:
        return
    if options.packs == "wrapped":
        raise UsageError("--packing_strategy wrapped would cut images apart. Leave it out.")
    if (options.sequence_parallel or options.context_degree > 1) and needs_whole_sequences(config):
        raise UsageError(
            "This model needs whole sequences for its images. Leave --sequence_parallel and --context_degree out."
        )
    if options.fsdp_mode == "graph":
        raise UsageError("--fsdp_mode graph takes no vision tower. Leave it out.")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for path, _, place in (each for images in stored for each in images.files()):
            if not stamp_of(path):
                raise UsageError(f"{place}: this node lacks the image {path}. Every node needs the images' files.")


def collator(images: Images | None, model: Model) -> Callable[[Batch, Sequence[Example]], Batch] | None:
    return None if images is None else functools.partial(_with_images, images, unwrap(model))


def _with_images(images: Images, model: Model, batch: Batch, examples: Sequence[Example]) -> Batch:
    if not (inputs := images.inputs_for(examples, batch["input_ids"])):
        return batch
    batch = batch | inputs
    if "position_ids" in batch:  # of a padded batch, the model works them out itself
        counts = [len(example.images) for example in examples]
        batch["position_ids"] = packed_position_ids(model, batch, list(map(len, examples)), counts)
    return batch


def trained_projectors(model: Model, train_vision: str) -> dict[str, nn.Module]:
    if train_vision == "none":
        return {}
    if not (projectors := find_projectors(unwrap(model))) and train_vision == "projector":
        raise UsageError("No module of this model's tower is named like a projector. Pass --train_vision none or all.")
    return projectors


def with_vision_targets(model: Model, targets: dict[str, Any], train_vision: str) -> dict[str, Any]:
    """A LoRA config's fields. The projectors train whole, and the rest of the tower is adapted only under "all"."""
    projectors, names = trained_projectors(model, train_vision), {module: n for n, module in model.named_modules()}
    towers = [names[tower] for tower in find_towers(model)]
    targets = targets | {"modules_to_save": [*(targets["modules_to_save"] or ()), *projectors] or None}
    if train_vision != "all":
        return targets | {"exclude_modules": _within(towers)} if towers else targets
    if isinstance(targets["target_modules"], list):
        linear = [name for name, module in vision_modules(model).items() if isinstance(module, nn.Linear)]
        targets["target_modules"] = [*targets["target_modules"], *linear]
    return targets | {"exclude_modules": _within([*projectors, *(name for name in towers if "audio" in name)])}


def freeze_towers(model: Model, train_vision: str, has_adapters: bool) -> None:
    """All of them that is not to train. Under LoRA, the config has said what is."""
    modules = (
        vision_modules(unwrap(model))
        if train_vision == "all" or has_adapters
        else trained_projectors(model, train_vision)
    )
    kept = (
        {parameter for module in modules.values() for parameter in module.parameters()}
        if train_vision != "none"
        else ()
    )
    for parameter in tower_parameters(model):
        if parameter not in kept:
            parameter.requires_grad_(False)


def check_adapters_tower(model: Model, train_vision: str) -> None:
    """A given adapter's own config says what trains, and one that was made on text has nothing in the tower."""
    if train_vision == "none" or any(parameter.requires_grad for parameter in tower_parameters(model)):
        return
    if train_vision == "all":
        raise UsageError(
            "--train_vision all is set, but the adapter has nothing in the vision tower. Merge it with moe-parallel "
            "export, and train the merged model."
        )
    logger.warning("the adapter has nothing in the vision tower, so the projector stays frozen.")


def learning_rates_of(options: Options, model: Model) -> dict[str, float] | None:
    """`--learning_rates`, after the projectors' own."""
    if options.projector_learning_rate is None:
        return options.learning_rates
    projectors = find_projectors(unwrap(model))
    if not any(parameter.requires_grad for module in projectors.values() for parameter in module.parameters()):
        raise UsageError("--projector_learning_rate is set, but no projector trains in this run. Leave it out.")
    names = "|".join(map(re.escape, projectors))
    return {rf"({names})\.": options.projector_learning_rate, **(options.learning_rates or {})}


def _within(names: Sequence[str]) -> str:
    """A pattern for these modules and all in them."""
    return rf"({'|'.join(map(re.escape, names))})(\..*)?"
