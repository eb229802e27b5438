"""Loading a model's processor with only its text and image parts. The video parts would need torchvision."""

import copy
import inspect
from pathlib import Path
from typing import Any

import xxhash
from transformers import PROCESSOR_MAPPING, AutoImageProcessor, PretrainedConfig, PreTrainedTokenizerBase

from moe_parallel.errors import UsageError, first_line
from moe_parallel.files.model_folder import PROCESSOR_FILES
from moe_parallel.pretrained.repo import Repo

IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def processor_signature(repo: Repo) -> str:
    paths = filter(None, (repo.file(file) for file in IMAGE_PROCESSOR_FILES))
    return xxhash.xxh3_64_hexdigest(b"".join(Path(path).read_bytes() for path in paths))


def read_processor(repo: Repo, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> Any:
    repo.fetch(PROCESSOR_FILES)
    if not any(repo.file(file) for file in IMAGE_PROCESSOR_FILES):
        raise UsageError(
            f"The data has images, and {repo} has no {IMAGE_PROCESSOR_FILES[0]}. Copy it from the model's release."
        )
    try:
        cls = PROCESSOR_MAPPING[type(config)]
        settings = cls.get_processor_dict(repo.name, **repo.loading_options())[0]
        parts: dict[str, Any] = dict.fromkeys(cls.get_attributes())
        image_processor = AutoImageProcessor.from_pretrained(repo.name, **repo.loading_options())
        # Gemma 4's adds a token to the tokenizer that it is given.
        parts |= {"tokenizer": copy.deepcopy(tokenizer), "image_processor": image_processor}
        own = {key: value for key, value in settings.items() if key in inspect.signature(cls.__init__).parameters}
        lenient = type(cls.__name__, (cls,), {"check_argument_for_proper_class": lambda *arguments: None})
        return lenient(**own | parts)
    except (ImportError, KeyError, OSError, ValueError, AttributeError) as error:
        raise UsageError(
            f"The processor of {repo} cannot be loaded ({first_line(error)}). Install torchvision if that error asks "
            "for it, or download the model's files again."
        ) from error
