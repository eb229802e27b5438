"""Training on images: loading the processor, checking the image options, and adding pixels to the batches."""

import functools
import os
from collections.abc import Callable, Sequence

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.loader import Batch
from moe_parallel.data.examples import Example
from moe_parallel.data.images.processor import Images, stamp_of
from moe_parallel.data.prefixes import FOREST
from moe_parallel.data.stored import Examples
from moe_parallel.errors import UsageError
from moe_parallel.models.vision import (
    image_token_of,
    images_see_ahead,
    packed_position_ids,
)
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.data import DataOptions, ImageOptions
from moe_parallel.pretrained.processor import processor_signature, read_processor
from moe_parallel.pretrained.repo import Repo


def images_of(
    options: ImageOptions, repo: Repo, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> Images | None:
    """Return the model's image processing, or None if the run takes no images."""
    if not options.use_images or (token := image_token_of(config)) is None:
        return None
    return Images(
        read_processor=functools.partial(read_processor, repo, config, tokenizer),
        signature=processor_signature(repo),
        image_token_id=token,
        folder=options.image_folder and os.path.abspath(options.image_folder),  # noqa: PTH100
        most_pixels=options.max_image_pixels,
        allows_urls=options.allow_image_urls,
    )


def check_images(options: DataOptions, sets: Sequence[Examples]) -> None:
    """Refuse image options that have no effect, wrapped packing of images, and image files that a node lacks.

    Each rank calls it once the data is read. The first of the `sets` is the training set.
    """
    stored = [examples.images for examples in sets if examples.images]
    idle = [] if stored else ["image_folder"]
    idle += [] if sets[0].images else ["train_vision", "projector_learning_rate"]
    if given := [name for name in idle if name in options.images.given()]:
        raise UsageError(
            f"--{given[0]} is set, but the run trains on no images. Check the data, or leave the flag out."
        )
    if not stored:
        return
    if options.packs == "wrapped":
        raise UsageError("--packing_strategy wrapped would cut images apart. Leave it out.")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for path, _, place in (each for images in stored for each in images.files()):
            if not stamp_of(path):
                raise UsageError(f"{place}: this node lacks the image {path}. Copy the image files to every node.")


def require_layout_for_images(parallel: ParallelConfig, config: PretrainedConfig) -> None:
    if (parallel.layout.sequence_parallel or parallel.layout.context > 1) and images_see_ahead(config):
        raise UsageError(
            "In this model an image's tokens attend to each other in both directions, so a sequence with images cannot "
            "be split over ranks. Leave out --sequence_parallel and --context_degree."
        )
    if parallel.uses_simple_fsdp:
        raise UsageError("--fsdp_mode graph does not support a vision tower. Leave the flag out.")


def collator(images: Images | None, model: Model) -> Callable[[Batch, Sequence[Example]], Batch] | None:
    return None if images is None else functools.partial(_with_images, images, unwrap(model))


def _with_images(images: Images, model: Model, batch: Batch, examples: Sequence[Example]) -> Batch:
    """Add the pixels of the images that are computed, and their tokens' positions."""
    shared = batch[FOREST].shared if FOREST in batch else [0] * len(examples)
    computed = [
        image for path, start in zip(examples, shared, strict=True) for image in path.images if image.start >= start
    ]
    if not (inputs := images.inputs_for(computed, batch["input_ids"])):
        return batch
    batch = batch | inputs
    if "position_ids" in batch:  # of a padded batch, the model works them out itself
        numbers = {image.checksum: number for number, image in enumerate(computed)}
        of_examples = [[numbers[image.checksum] for image in example.images] for example in examples]
        batch["position_ids"] = packed_position_ids(model, batch, list(map(len, examples)), of_examples)
    return batch
