"""Every causal language model with experts in the installed transformers, built tiny and verified.

    python -m tests.families [MODEL_TYPE ...]

prints the table in docs/models.md.
"""

import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from peft import LoraConfig
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe_parallel import Layout, UsageError, load_model, save_pretrained
from moe_parallel.lora.kinds import targets_of
from moe_parallel.models.moe.find import find_experts, has_interface, unsupported_reason
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS, shrunk
from moe_parallel.options.run import Options
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.planner.profile import ModelProfile
from moe_parallel.train.data.batching import check_packing
from moe_parallel.verify.run import save_random_model, verify
from tests.building import build_model
from tests.lora.stock import randomize_adapters
from tests.ranks import on_ranks
from tests.releases import add_by_name, load_release, logits, other_files, stored

GEMMA4 = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 64}
INDEXER |= {"indexer_compress_ratio": 4}
# What a family's default config leaves open, or has no experts without.
SETTINGS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "d_model": 64},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "gemma4": {"text_config": GEMMA4},
    "gemma4_text": GEMMA4,
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
}
CHECKS = {
    "experts": {},
    "LoRA": {"use_lora": "all", "lora_r": 3, "merge_lora": True},
    "ETP, tensor, sequence, loss": {"use_tp_sharding": True, "tensor_degree": 2, "sequence_parallel": True}
    | {"loss_parallel": True},
    "packs": {"packing": True},
    "context": {"context_degree": 2},
}


def find_families():
    def has_experts(name):
        files = (Path(transformers.__file__).parent / "models" / model_type_to_module_name(name)).glob("modeling_*.py")
        return any(re.search(r"class \w*Experts\w*\(nn\.Module", file.read_text()) for file in files)

    return sorted(filter(has_experts, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def check_family(name):
    """For each check: "passes", or what it was refused with. A mismatch or a crash raises."""
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(
            shrunk(CONFIG_MAPPING[name](**SETTINGS.get(name, {})), FEW_HEADS_AND_EXPERTS), Path(folder), torch.float32
        )
        return on_ranks(2, _run_checks, folder)[0]


def check_exports(name):
    """With no update, the export is its source. The per-expert adapter, added to that by name, is what was trained."""
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch)
        config = shrunk(CONFIG_MAPPING[name](**SETTINGS.get(name, {})), FEW_HEADS_AND_EXPERTS)
        if whole := MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None):
            config.architectures = [whole.__name__]
        save_random_model(config, source, torch.float32)
        (source / "LICENSE").write_text("Do as you please.")
        (source / "preprocessor_config.json").write_text("{}")
        trained = on_ranks(2, _export_all, source, out)[0]
        torch.testing.assert_close(stored(out / "model"), stored(source), rtol=0, atol=0)
        assert other_files(out / "model") == other_files(source)
        untrained, added = (
            logits(load_release(each)) for each in (source, add_by_name(source, out / "adapter", out / "sum"))
        )
        assert (added - trained).norm() < 1e-3 * (untrained - trained).norm()


def _export_all(source, out):
    warnings.simplefilter("ignore")
    model = build_model(source, torch.float32)
    layout = Layout(expert=1 if any(map(unsupported_reason, find_experts(model).values())) else 2)
    save_pretrained(load_model(source, layout, dtype=torch.float32), out / "model")
    targets = targets_of(model, "all" if layout.expert == 2 else "attn-only")
    # LongCat's router reads this layer's weight and never calls it, so in a training its B stays zero.
    config = LoraConfig(r=3, lora_alpha=5, exclude_modules=["router.classifier"], **targets)
    model = randomize_adapters(load_model(source, layout, dtype=torch.float32, peft_config=config))
    save_pretrained(model, out / "adapter", adapter_format="per-expert")
    again = load_model(source, layout, dtype=torch.float32, adapter_name_or_path=out / "adapter")
    torch.testing.assert_close(logits(again), trained := logits(model), atol=1e-3, rtol=1e-3)
    return trained


def _run_checks(folder):
    warnings.simplefilter("ignore")
    exact = {"load_model_dtype": "float32", "mixed_precision": "no", "activation_checkpointing": "auto"}
    sizes = {"max_seq_length": 20, "per_device_train_batch_size": 2, "truncate_model_for_debug": 99}
    _check_sizes(folder)
    options, results = Options.of(model_name_or_path=folder, expert_degree=2, **exact, **sizes), {}
    for check, changes in CHECKS.items():
        try:
            if check == "packs":  # verify would go on with padded examples
                check_packing(options.changed(**changes).data, packing_unsupported_reason(build_model(folder, None)))
            results[check] = _passes(check, options.changed(**changes))
        except UsageError as error:
            results[check] = str(error)
            if "--expert_degree 1" in str(error):
                _passes("plain FSDP2", options.changed(expert_degree=1, packing=True))
                return results | {"packs": packing_unsupported_reason(build_model(folder, None)) or "passes"}
            assert check != "experts", error
    return results


def _check_sizes(folder):
    """What `plan` and the meters read off the config is what the experts are called with."""
    model, chosen = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"), set()
    for experts in filter(has_interface, find_experts(model).values()):
        experts.register_forward_pre_hook(lambda _, args: chosen.update(index.shape[-1] for index in args[1:2]))
    model(input_ids=torch.arange(2, 10)[None], use_cache=False)
    assert chosen <= {sizes.top_k for sizes in ModelProfile(model).layer_sizes}
    assert FlopCounter.of(model).count([8], 8) > 0


def _passes(check, options):
    wrong = [verdict for verdict in verify(options, torch.device("cpu"), False, 1) if not verdict.passes]
    assert not wrong, (check, wrong)
    return "passes"


def table_row(name, results):
    cells = [{"passes": "yes", None: ""}.get(results.get(check), "refused") for check in CHECKS]
    reasons = [re.search(r"(?:: they|The model) (.*?)(?:, so|\. | \()|$", text)[1] or text for text in results.values()]
    return f"| `{name}` | {' | '.join(cells)} | {'; '.join(dict.fromkeys(r for r in reasons if r != 'passes'))} |"


def _row_or_failure(name):
    try:
        return table_row(name, check_family(name))
    except Exception as error:
        return f"| `{name}` | FAILS: {' '.join(str(error).split())[-900:]} |"


if __name__ == "__main__":
    from tests.families import _row_or_failure as row  # so that the ranks can import what they are to run

    torch.set_num_threads(1)
    for family in sys.argv[1:] or find_families():
        print(row(family), flush=True)
