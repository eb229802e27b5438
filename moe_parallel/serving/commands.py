"""The commands that serve an export, for a run's last lines and for the model card."""

import shlex
from typing import NamedTuple

from moe_parallel.serving.export import Export

# vLLM takes only these as its highest rank, and 16 by default.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


class Recipe(NamedTuple):
    title: str
    commands: list[str]


def recipes(export: Export, folder: str, base: str) -> list[Recipe]:
    """`folder` and `base` are where the reader has the export and its base model."""
    here, base = shlex.quote(folder), shlex.quote(base)
    if export.adapter_format is None:
        return [
            Recipe("Try it", [f"moe-parallel generate --model_name_or_path {here} --prompt Hello"]),
            Recipe(
                "Serve it with vLLM or SGLang",
                [f"vllm serve {here}", f"python -m sglang.launch_server --model-path {here}"],
            ),
            Recipe(
                "Or with llama.cpp",
                [f"python convert_hf_to_gguf.py {here} --outfile model.gguf", "llama-server -m model.gguf --jinja"],
            ),
        ]

    def exported(name: str, *flags: str) -> str:
        output = shlex.quote(f"{folder.rstrip('/')}-{name}")
        return " ".join(["moe-parallel export --adapter", here, *flags, "--output_dir", output])

    found = [Recipe("Try it", [f"moe-parallel generate --adapter {here} --prompt Hello"])]
    if export.adapter_format == "vllm":
        found.append(_vllm(export, here, base))
    elif export.adapter_format == "sglang":
        found.append(_sglang(export, here, base))
    elif export.adapter_format == "per-expert" and not export.has_whole_modules:
        found.append(_llama_cpp(export, here, base))
    elif not export.has_whole_modules:
        title = "A server may ignore an adapter in this form. Convert it for vLLM, for SGLang or for llama.cpp"
        found.append(
            Recipe(title, [exported(name, "--adapter_format", name) for name in ("vllm", "sglang", "per-expert")])
        )
    return [*found, Recipe("Merge it into a model that any server loads", [exported("merged")])]


def as_text(found: list[Recipe]) -> str:
    return "\n".join(line for title, commands in found for line in (f"{title}:", *(f"  {each}" for each in commands)))


def _vllm(export: Export, folder: str, base: str) -> Recipe:
    words = [f"vllm serve {base} --enable-lora --lora-modules tuned={folder}"]
    if export.rank > _VLLM_RANKS[0]:
        words.append(f"--max-lora-rank {next((rank for rank in _VLLM_RANKS if rank >= export.rank), export.rank)}")
    if export.has_new_tokenizer:
        words.append(f"--tokenizer {folder}")
    if export.new_stop_tokens:
        words.append(f"--generation-config {folder}")
    return Recipe('Serve it with vLLM, and ask for "model": "tuned"', [" ".join(words)])


def _sglang(export: Export, folder: str, base: str) -> Recipe:
    words = [f"python -m sglang.launch_server --model-path {base} --enable-lora --lora-paths tuned={folder}"]
    if export.has_new_tokenizer:
        words.append(f"--tokenizer-path {folder}")
    stops = f' and "stop_token_ids": {export.new_stop_tokens}' if export.new_stop_tokens else ""
    return Recipe(f'Serve it with SGLang, and ask with "lora_path": "tuned"{stops}', [" ".join(words)])


def _llama_cpp(export: Export, folder: str, base: str) -> Recipe:
    template = f" --chat-template-file {folder}/chat_template.jinja" if export.has_new_template else ""
    commands = [
        f"python convert_lora_to_gguf.py {folder} --outfile adapter.gguf",
        f"llama-server -m base.gguf --lora adapter.gguf --jinja{template}",
    ]
    return Recipe(f"Serve it with llama.cpp, where base.gguf is {base}", commands)
