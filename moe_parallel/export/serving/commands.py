"""The commands that serve an export, for a run's last lines and for the model card."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_parallel.errors import either
from moe_parallel.export.serving.description import Export

# vLLM takes only these as its highest rank, and 16 by default.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_SERVERS = {"vllm": "vLLM", "sglang": "SGLang", "per-expert": "llama.cpp"}


class Recipe(NamedTuple):
    title: str
    commands: list[str]


def recipes(export: Export, folder: str, base: str, names_base: bool = False) -> list[Recipe]:
    """Return the commands with which a user can try, serve, convert or merge an export.

    `folder` and `base` are where the user has the export and its base model. With `names_base`, the moe-parallel
    commands also name the base model, because the path that the adapter records is from another machine.
    """
    here = shlex.quote(folder)
    ours = " --trust_remote_code" if export.runs_own_code else ""
    servers_read_it = export.quantization_method != "bitsandbytes"  # for which vLLM has no built-in method
    if export.adapter_format is None:
        theirs = _own_code(export)
        servers = [f"vllm serve {here}{theirs}", f"python -m sglang.launch_server --model-path {here}{theirs}"]
        llama_cpp = [f"python convert_hf_to_gguf.py {here} --outfile model.gguf", "llama-server -m model.gguf --jinja"]
        found = [Recipe("Try it", [f"moe-parallel generate --model_name_or_path {here}{ours} --prompt Hello"])]
        found += [Recipe("Serve it with vLLM or SGLang", servers)] if servers_read_it else []
        # Whether it reads another quantized format depends on the family. It runs Granite's NVFP4 wrongly.
        is_for_llama_cpp = export.quantization_method in (None, "mxfp4")
        return found + ([Recipe("Or serve it with llama.cpp", llama_cpp)] if is_for_llama_cpp else [])

    if names_base:
        ours += f" --model_name_or_path {shlex.quote(base)}"
    if export.truncated_to:
        ours += f" --truncate_model_for_debug {export.truncated_to}"

    def exported(name: str, flags: str = "") -> str:
        return f"moe-parallel export --adapter {here}{ours}{flags} --output_dir {shlex.quote(f'{folder}-{name}')}"

    found = [Recipe("Try it", [f"moe-parallel generate --adapter {here}{ours} --prompt Hello"])]
    serve = {"vllm": _vllm, "sglang": _sglang, "per-expert": _llama_cpp}
    # A server would put a truncated model's adapter on the whole model.
    forms = [*export.served_forms, *({export.adapter_format} & {"vllm", "sglang"})]
    forms = forms if servers_read_it and not export.truncated_to else []
    if export.config_overrides:  # llama.cpp would run it with the base's own settings
        forms = [name for name in forms if name != "per-expert"]
    at_hand = {export.adapter_format, *export.server_folders}
    found += [serve[name](export, folder, shlex.quote(base)) for name in serve if name in forms and name in at_hand]
    if others := [name for name in serve if name in forms and name not in at_hand]:
        title = f"Convert it for {either(_SERVERS[name] for name in others)}"
        found.append(Recipe(title, [exported(name, f" --adapter_format {name}") for name in others]))
    found.append(Recipe("Merge it into a model that any server loads", [exported("merged")]))
    if export.quantization_method and servers_read_it:
        command = exported("quantized", " --export_quantization source")
        found.append(Recipe("Or merge it into a model in the base model's quantized format", [command]))
    return found


def as_text(found: list[Recipe]) -> str:
    return "\n".join(line for title, commands in found for line in (f"{title}:", *(f"  {each}" for each in commands)))


def vllm_overrides(overrides: Mapping[str, Any]) -> str:
    """Return the flag with which vLLM applies a model's config overrides."""
    return f"--hf-overrides {shlex.quote(json.dumps(overrides))}"


def _folder_for(server: str, export: Export, folder: str) -> str:
    subfolder = export.server_folders.get(server)
    return shlex.quote(f"{folder}/{subfolder}" if subfolder else folder)


def _own_code(export: Export) -> str:
    return " --trust-remote-code" if export.runs_own_code else ""


def _revision(export: Export) -> str:
    """Return the flag with which vLLM and SGLang load the commit that the adapter was trained on."""
    return f" --revision {shlex.quote(export.base_commit)}" if export.base_commit else ""


def _vllm(export: Export, folder: str, base: str) -> Recipe:
    adapter, folder = _folder_for("vllm", export, folder), shlex.quote(folder)
    words = [f"vllm serve {base}{_revision(export)}{_own_code(export)} --enable-lora --lora-modules tuned={adapter}"]
    if export.rank > _VLLM_RANKS[0]:
        words.append(f"--max-lora-rank {next((rank for rank in _VLLM_RANKS if rank >= export.rank), export.rank)}")
    if export.has_new_tokenizer:
        words.append(f"--tokenizer {folder}")
    if export.new_stop_tokens:
        words.append(f"--generation-config {folder}")
    if export.config_overrides:
        words.append(vllm_overrides(export.config_overrides))
    return Recipe('Serve it with vLLM, and in each request set "model": "tuned"', [" ".join(words)])


def _sglang(export: Export, folder: str, base: str) -> Recipe:
    adapter, folder = _folder_for("sglang", export, folder), shlex.quote(folder)
    words = [f"python -m sglang.launch_server --model-path {base}{_revision(export)}{_own_code(export)}"]
    words.append(f"--enable-lora --lora-paths tuned={adapter}")
    if export.has_new_tokenizer:
        words.append(f"--tokenizer-path {folder}")
    if export.config_overrides:
        words.append(f"--json-model-override-args {shlex.quote(json.dumps(export.config_overrides))}")
    stops = f' and "stop_token_ids": {export.new_stop_tokens}' if export.new_stop_tokens else ""
    return Recipe(f'Serve it with SGLang, and in each request set "lora_path": "tuned"{stops}', [" ".join(words)])


def _llama_cpp(export: Export, folder: str, base: str) -> Recipe:
    folder, words = shlex.quote(folder), ["llama-server -m base.gguf --lora adapter.gguf --jinja"]
    if export.has_new_template:
        words.append(f"--chat-template-file {folder}/chat_template.jinja")
    if export.new_stop_tokens:
        words.append(f"--override-kv tokenizer.ggml.eot_token_id=int:{export.new_stop_tokens[0]}")
    # The converter takes the name in the adapter's config for one on the hub.
    local = f" --base {base}" if Path(export.base).is_absolute() else ""
    commands = [f"python convert_lora_to_gguf.py {folder}{local} --outfile adapter.gguf", " ".join(words)]
    return Recipe(f"Serve it with llama.cpp, where base.gguf is {base}", commands)
