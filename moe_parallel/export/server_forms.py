"""Writing an adapter's folder so that vLLM and SGLang either apply the whole adapter or refuse it.

Both skip a tensor for which they have no module, and then answer with the base model. So where a server would do that,
the config gets one more name, which that server cannot load and quotes in its error: for vLLM in `modules_to_save`, and
for SGLang in `target_modules`. The name says what to do. PEFT skips a name that matches no module.
"""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME
from torch import Tensor

from moe_parallel.errors import UsageError, is_main_process, warn
from moe_parallel.export.adapter_forms import (
    AdapterFiles,
    convert_adapter,
    empty_adapter,
    for_both_classes,
    served_forms,
)
from moe_parallel.lora.formats import write_adapter, write_adapter_config
from moe_parallel.lora.servers import CHECKED, SERVERS
from moe_parallel.models.layers import count_layers
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.pretrained.adapter import NOT_FOR, Facts
from moe_parallel.pretrained.source import Source, find_source

_REFUSED_FIELD = {"vllm": "modules_to_save", "sglang": "target_modules"}


@dataclass(frozen=True)
class AdapterForm:
    adapter_format: str = "peft"
    text_only: bool = False
    # PEFT's form comes with that of each server which needs another, and is known to load it.
    with_server_forms: bool = True


def adapter_folders(
    model: Model, tensors: dict[str, Tensor], source: Source | None, form: AdapterForm
) -> dict[str, AdapterFiles]:
    """Return the files to write, keyed by subfolder. The files in the requested format are under the empty name."""
    adapter_format, text_only = form.adapter_format, form.text_only
    files = convert_adapter(model, tensors, source, adapter_format, text_only)
    if source and not source.is_same_kind:  # a classifier, of whose serving nothing is known
        return {"": files}
    if source and adapter_format in SERVERS and source.config.model_type not in CHECKED[adapter_format]:
        warn(
            f"{SERVERS[adapter_format]} has not been seen to load an adapter of a {source.config.model_type} model, "
            "and it skips tensors that it does not know. Check its answers against moe-parallel generate, or merge the "
            "adapter."
        )
    forms = {adapter_format: files} if adapter_format in SERVERS else {}
    # A server would put a truncated model's adapter on the whole model.
    if source and count_layers(model.config) == count_layers(source.config):
        for server in SERVERS.keys() - forms.keys():
            with contextlib.suppress(UsageError):
                forms[server] = convert_adapter(model, tensors, source, server, text_only=False)
    checked = served_forms(model, source, tensors)
    beside = [
        server
        for server in SERVERS
        if form.with_server_forms and adapter_format == "peft" and server in checked and server in forms
        if not _applies_whole(server, files, forms[server])
    ]

    def guarded(own: AdapterFiles, written: AdapterFiles) -> AdapterFiles:
        config = copy.copy(written.config)
        for server, field in _REFUSED_FIELD.items():
            if server not in forms or not _applies_whole(server, own, forms[server]):
                advice = "merge it with moe-parallel export"
                if server in forms:
                    advice = f"run moe-parallel export --adapter_format {server}"
                advice = f"load the folder named {server}" if server in beside else advice
                setattr(config, field, [*(getattr(config, field) or ()), f"{NOT_FOR}{SERVERS[server]} - {advice}"])
        return AdapterFiles(config, written.tensors)

    main = for_both_classes(files, source.classes) if source and adapter_format == "peft" and not text_only else files
    return {"": guarded(files, main)} | {server: guarded(forms[server], forms[server]) for server in beside}


def warn_if_not_served(model: Model) -> None:
    """Warn, before any training, of an adapter that vLLM could not load beside its base. No weight is read."""
    if is_main_process() and (source := find_source(unwrap(model))) and source.is_same_kind:
        try:
            convert_adapter(model, empty_adapter(model), source, "vllm", text_only=False)
        except UsageError as error:
            warn(f"This adapter can be served only after a merge. {error}")


def write_folders(folders: dict[str, AdapterFiles], folder: Path, facts: Facts) -> None:
    """Write the result of `adapter_folders`. Two servers that take the same tensors share one hard-linked file."""
    written: dict[frozenset[str], Path] = {}
    for name, files in folders.items():
        (folder / name).mkdir(exist_ok=True)
        weights, keys = folder / name / SAFETENSORS_WEIGHTS_NAME, frozenset(files.tensors)
        if keys in written:
            with contextlib.suppress(OSError):  # some file systems have no hard links
                weights.hardlink_to(written[keys])
        if weights.exists():
            write_adapter_config(files.config, folder / name)
        else:
            write_adapter(files.config, files.tensors, folder / name, facts)
        if name:
            written[keys] = weights


def count_bytes(folders: dict[str, AdapterFiles]) -> int:
    """Return the size of the tensors that `write_folders` writes."""
    distinct = {(bool(name), frozenset(files.tensors)): files for name, files in folders.items()}
    return sum(tensor.nbytes for files in distinct.values() for tensor in files.tensors.values())


def server_folders(folders: dict[str, AdapterFiles]) -> dict[str, str]:
    """Map each server that can load one of the `folders` to the name of that folder."""
    return {
        server: folder
        for server, field in _REFUSED_FIELD.items()
        for folder, files in folders.items()
        if folder in ("", server) and not any(name.startswith(NOT_FOR) for name in getattr(files.config, field) or ())
    }


def _applies_whole(server: str, files: AdapterFiles, its_form: AdapterFiles) -> bool:
    if server == "vllm":
        return files.tensors.keys() == its_form.tensors.keys()
    # SGLang fills in a missing k_proj, and knows neither rsLoRA nor a rank or an alpha for each module.
    missing = [key for key in files.tensors.keys() ^ its_form.tensors.keys() if ".k_proj." not in key]
    config = files.config
    return not (missing or config.use_rslora or config.rank_pattern or config.alpha_pattern)
