"""Tiny models in the layout of their releases, and what an export has to be, worked out from their files."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from moe_parallel.convert import convert
from moe_parallel.options.commands import ConvertOptions
from tests import tiny_models

TEXT = tiny_models.COMMON | {"hidden_size": 32, "head_dim": 16, "num_experts_per_tok": 2, "intermediate_size": 20}
TEXT |= {"num_experts": 4, "moe_intermediate_size": 12}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
TOWER |= {"num_position_embeddings": 16}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
ROW = torch.arange(3, 40)[None]
# A stack of experts that is stored fused, by the end of its key, and the projections in it.
STACKS = {
    r"(gate_up_proj|input_linear\.weight|fc1\.weight|w13_weight)": ("gate_proj", "up_proj"),
    r"up_proj": ("up_proj",),
    r"(down_proj|output_linear\.weight|fc2\.weight|w2_weight)": ("down_proj",),
}
USUAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def stored(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def export_checkpoint(checkpoint, out, **flags):
    convert(ConvertOptions.of(checkpoint=str(checkpoint), output_dir=str(out), **flags))


def read_json(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def edit_json(folder, name, edit):
    Path(folder, name).write_text(json.dumps(edit(read_json(folder, name)), indent=1))


def other_files(folder):
    """The bytes of all but the weights, the card and what a run or a trainer adds."""
    skipped = (
        r"model.*\.safetensors.*|adapter_model\.safetensors|README\.md|metrics\.jsonl|.*_load\.json|training_args\.bin"
    )
    files = [file for file in Path(folder).iterdir() if file.is_file() and not re.fullmatch(skipped, file.name)]
    return {
        file.name: file.read_bytes()
        for file in files
        if file.name not in ("run.json", "resolved_options.yaml", ".lock")
    }


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=ROW, use_cache=False).logits


def load_release(folder, **options):
    """As the class that its config names."""
    cls = getattr(transformers, read_json(folder)["architectures"][0])
    options = {"dtype": torch.float32, "experts_implementation": "eager", "attn_implementation": "eager"} | options
    model, problems = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not problems["missing_keys"], problems
    return model


def save_release(name, folder):
    """Each stops at its template's end of turn already, so that an export has nothing to add."""
    folder = Path(folder)
    if name == "qwen3_5":
        text = TEXT | DELTA_NET | {"shared_expert_intermediate_size": 20}
        config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=TOWER)
        _save_with_tower(transformers.Qwen3_5MoeForConditionalGeneration, config, folder)
        save_file(stored(folder) | {"mtp.fc.weight": torch.randn(3, 5)}, folder / "model.safetensors", {"format": "pt"})
    elif name == "qwen3_vl":
        text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
        tower = TOWER | {"deepstack_visual_indexes": [0]}
        config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=tower)
        _save_with_tower(transformers.Qwen3VLMoeForConditionalGeneration, config, folder)
        tensors = {key: (t.mT if ".experts." in key else t).contiguous() for key, t in stored(folder).items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    elif name == "whole_gemma4":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
        tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
        text = tiny_models.build("gemma4", pad_token_id=0).config.to_dict()
        config = AutoConfig.for_model("gemma4", text_config=text, vision_config=tower)
        _save_with_tower(transformers.Gemma4ForConditionalGeneration, config, folder)
    elif name == "old_qwen3":
        tiny_models.save(tiny_models.build("qwen3"), folder)
        gone = ("rope_parameters", "num_local_experts", "dtype")
        old = {"rope_theta": 1e6, "rope_scaling": None, "num_experts": 5, "torch_dtype": "float32"}
        old |= {"transformers_version": "4.51.0", "auto_map": {"AutoConfig": "own_config.Own"}}
        edit_json(folder, "config.json", lambda config: {k: v for k, v in config.items() if k not in gone} | old)
        (folder / "own_config.py").write_text("import transformers\nclass Own(transformers.Qwen3MoeConfig): pass\n")
        template = {"chat_template": (folder / "chat_template.jinja").read_text()}
        edit_json(folder, "tokenizer_config.json", lambda settings: settings | template)
        (folder / "chat_template.jinja").unlink()
        (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    else:
        tiny_models.save(tiny_models.build(name), folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 1], "temperature": 0.6, "do_sample": true}')
    (folder / "LICENSE").write_text("Do as you please.")
    return str(folder)


def _save_with_tower(cls, config, folder):
    torch.manual_seed(0)
    tiny_models.save(model := cls(config), folder)
    save_file({key: t.clone() for key, t in model.state_dict().items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
    (folder / "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen3VLVideoProcessor"}')


def add_by_name(base, adapter, out):
    """Write the base with a per-expert adapter's deltas added to its tensors. Every factor has to find its tensor."""
    tensors, factors, config = stored(base), stored(adapter), read_json(adapter, "adapter_config.json")
    assert not (
        config["rank_pattern"] or config["alpha_pattern"] or config["use_rslora"] or config["target_parameters"]
    )
    for key in [key for key in factors if re.search(r"lora_(embedding_)?A", key)]:
        a, b = factors.pop(key), factors.pop(re.sub(r"(lora_(embedding_)?)A", r"\1B", key))
        module = key.removeprefix("base_model.model.").partition(".lora_")[0]
        assert len(a) == config["r"]
        assert any(f".{module}".endswith(f".{target}") for target in config["target_modules"]), module
        delta = config["lora_alpha"] / config["r"] * b @ a
        name = next((name for name in (f"{module}.weight", module) if name in tensors), None)
        matrix = tensors[name] if name else _in_a_stack(tensors, module, read_json(base)["model_type"])
        matrix += delta.T if "lora_embedding" in key else delta
    for key, tensor in factors.items():
        tensors[key.removeprefix("base_model.model.").replace(".base_layer.", ".")].copy_(tensor)
    Path(out).mkdir()
    save_file(tensors, Path(out, "model.safetensors"), {"format": "pt"})
    Path(out, "config.json").write_bytes(Path(base, "config.json").read_bytes())
    return out


def _in_a_stack(tensors, module, family):
    block, expert, name = re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)", module).groups()
    name = USUAL_NAMES.get(name, name)
    [(key, names)] = [
        (key, names)
        for ending, names in STACKS.items()
        for key in tensors
        if name in names and re.fullmatch(rf"{re.escape(block)}(\.experts)?\.{ending}", key)
    ]
    matrix = tensors[key][int(expert)]
    matrix = matrix.T if family in ("gpt_oss", "aria_text", "qwen3_vl_moe", "ergo", "llama4", "llama4_text") else matrix
    if family == "gpt_oss" or key.endswith("w13_weight"):
        return matrix[names.index(name) :: len(names)]
    return matrix.chunk(len(names))[names.index(name)]
