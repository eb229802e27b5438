"""An export is its source with new weights, whichever way it was made."""

import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from moe_parallel import (
    Layout,
    MoeParallelWarning,
    UsageError,
    cli,
    iter_hf_weights,
    load_model,
    parallelize,
    save_pretrained,
)
from moe_parallel.export import configs
from moe_parallel.models.build import truncate
from moe_parallel.pretrained import side_files
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.source import Source
from moe_parallel.pretrained.weights import HFWeights
from tests.lora.stock import randomize_adapters
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain
from tests.released_configs import CONFIGS, NOT_IN_TRANSFORMERS, write_config
from tests.releases import edit_json, load_release, logits, other_files, read_json, stored
from tests.train.jobs import EXACT, job, write_rows


def export_every_way(source, rows, out):
    """With a rate of zero, so that each is an export after no update."""
    from datasets import Dataset
    from trl import SFTConfig

    from moe_parallel.integrations import MoESFTTrainer

    job(source, rows, out / "script", f"{EXACT} --max_steps 1 --learning_rate 0 --save_steps 1")
    job(source, rows, out / "merged", f"{EXACT} --max_steps 1 --learning_rate 0 --use_lora all --merge_lora")
    save_pretrained(load_model(source, dtype=torch.float32), out / "load_model")
    save_pretrained(parallelize(load_release(source)), out / "parallelize")
    settings = SFTConfig(str(out / "trainer-run"), max_steps=1, learning_rate=0, use_cpu=True, bf16=False, report_to=[])
    dataset, tokenizer = Dataset.from_dict({"text": ["one two"] * 16}), AutoTokenizer.from_pretrained(source)
    trainer = MoESFTTrainer(source, args=settings, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(out / "trainer")


@pytest.mark.parametrize("name", ["qwen3_5", slow("old_qwen3"), slow("qwen3_vl"), slow("granite"), slow("gpt_oss")])
def test_every_way_gives_the_sources_files(release, tmp_path, name):
    source = release(name)
    on_ranks(2, export_every_way, source, write_rows(tmp_path / "rows"), tmp_path)
    for way, given in {
        "checkpoint": ["--checkpoint", tmp_path / "script/checkpoint-1"],
        "trainers checkpoint": ["--checkpoint", tmp_path / "trainer-run/checkpoint-1"],
        "adapter": ["--adapter", tmp_path / "merged/adapter"],
    }.items():
        cli.main(["export", *map(str, given), "--output_dir", str(tmp_path / way)])
    ways = ["script", "merged", "load_model", "parallelize", "trainer", "checkpoint", "trainers checkpoint", "adapter"]
    for way in ways:
        torch.testing.assert_close(stored(tmp_path / way), stored(source), rtol=0, atol=0)
        assert other_files(tmp_path / way) == other_files(source), way
        assert "library_name: transformers" in (tmp_path / way / "README.md").read_text()
    assert len({(tmp_path / way / "model.safetensors").read_bytes() for way in ways}) == 1


def save_changed(source, out, tokenizer_changes=None, **options):
    tokenizer = AutoTokenizer.from_pretrained(source)
    for name, value in (tokenizer_changes or {}).items():
        setattr(tokenizer, name, value)
    save_pretrained(load_model(source, **options), out, tokenizer=tokenizer)


def test_a_config_changes_only_where_the_model_has(release, tmp_path):
    on_ranks(2, save_changed, source := release("old_qwen3"), tmp_path, num_layers=2)
    changes = {"num_hidden_layers": 2, "mlp_only_layers": [], "torch_dtype": "bfloat16"}
    assert read_json(tmp_path) == read_json(source) | changes
    assert type(AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)).__name__ == "Own"


def test_a_truncated_release_keeps_its_class_and_its_tower(release, tmp_path):
    on_ranks(2, save_changed, source := release("qwen3_5"), tmp_path, num_layers=1)
    expected = {key: t for key, t in stored(source).items() if "layers.1." not in key and "mtp" not in key}
    torch.testing.assert_close(stored(tmp_path), expected, rtol=0, atol=0)
    assert len(load_release(tmp_path).model.language_model.layers) == 1


def test_a_tokenizer_changes_only_where_the_user_has(release, tmp_path):
    changes = {"chat_template": "{% for m in messages %}{{ m.content }}<turn>{% endfor %}", "eos_token": "<turn>"}
    on_ranks(1, save_changed, source := release("old_qwen3"), tmp_path, changes, dtype=torch.float32)
    assert read_json(tmp_path, "tokenizer_config.json") == read_json(source, "tokenizer_config.json") | changes
    assert other_files(tmp_path)["tokenizer.json"] == other_files(source)["tokenizer.json"]
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert {name: getattr(loaded, name) for name in changes} == changes
    stops = {"eos_token_id": [2, 3, 1]}
    assert read_json(tmp_path, "generation_config.json") == read_json(source, "generation_config.json") | stops
    assert read_json(tmp_path) == read_json(source) | stops


def save_resized(source, out):
    model, tokenizer = load_plain(source), AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    model.resize_token_embeddings(270, mean_resizing=False)
    model.config.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    model.generation_config.temperature = 0.2
    save_pretrained(parallelize(model), out, tokenizer=tokenizer)


def test_new_tokens_and_settings_are_written_in_the_sources_spelling(release, tmp_path):
    on_ranks(2, save_resized, source := release("old_qwen3"), tmp_path)
    rope = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert read_json(tmp_path) == read_json(source) | {"vocab_size": 270} | rope
    assert read_json(tmp_path, "generation_config.json")["temperature"] == 0.2
    assert stored(tmp_path).keys() == stored(source).keys()
    assert len(load_release(tmp_path).lm_head.weight) == 270
    assert len(AutoTokenizer.from_pretrained(tmp_path)) == len(AutoTokenizer.from_pretrained(source)) + 3


def test_token_ids_that_are_set_in_python_are_written(release, tmp_path):
    model = load_plain(release("mixtral"))
    model.config.pad_token_id = model.config.eos_token_id = model.generation_config.pad_token_id = 2
    save_pretrained(model, tmp_path)
    for name in ("config.json", "generation_config.json"):
        assert read_json(tmp_path, name).items() >= {"pad_token_id": 2, "eos_token_id": [2, 3, 1]}.items()


def test_an_export_takes_the_licence_and_the_code_of_an_earlier_one_away(release, tmp_path):
    source = shutil.copytree(release("mixtral"), tmp_path / "source")
    (source / "LICENSE").write_text("Another.")
    for each in (release("old_qwen3"), source):
        save_pretrained(load_plain(each), tmp_path / "out")
        assert other_files(tmp_path / "out") == other_files(each)


def test_with_no_network_an_export_has_what_the_cache_has(release, tmp_path):
    source = Path(release("mixtral"))
    with (
        mock.patch.object(Repo, "file", return_value=str(source / "config.json")),
        pytest.warns(match="may lack its licence"),
    ):
        assert side_files.fetch_side_files(Repo("me/base"))["tokenizer.json"] == source / "tokenizer.json"


def save_with_another_head(source, out):
    save_pretrained(parallelize(AutoModelForSequenceClassification.from_pretrained(source, num_labels=3)), out)


def test_a_model_with_another_head_is_not_called_its_source(release, tmp_path):
    on_ranks(2, save_with_another_head, release("mixtral"), tmp_path)
    assert "lm_head.weight" not in stored(tmp_path)
    assert load_release(tmp_path).score.out_features == 3


def save_with_no_source(source, out):
    model = load_model(source, dtype=torch.float32)
    dist.barrier()
    shutil.rmtree(source, ignore_errors=True)
    with pytest.warns(match="cannot take its class"):
        save_pretrained(model, out)


def test_an_export_outlives_its_source(release, tmp_path):
    on_ranks(1, save_with_no_source, shutil.copytree(release("mixtral"), tmp_path / "source"), tmp_path / "out")
    torch.testing.assert_close(logits(load_plain(tmp_path / "out")), logits(load_plain(release("mixtral"))))


def test_the_users_readme_and_licence_stay_and_the_sources_data_does_not_come_along(release, tmp_path):
    source, own = shutil.copytree(release("mixtral"), tmp_path / "source"), {"README.md": "Mine.", "LICENSE": "Mine."}
    for name in (private := ("rows.jsonl", "train.py", "sklearn.model")):
        (source / name).write_text("{}")
    (out := tmp_path / "out").mkdir()
    for name, text in own.items():
        (out / name).write_text(text)
    on_ranks(1, save_changed, source, out)
    assert {name: (out / name).read_text() for name in own} == own
    assert not [name for name in private if (out / name).exists()]


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in NOT_IN_TRANSFORMERS])
def test_a_released_config_that_is_truncated_keeps_its_keys(name, tmp_path, recwarn):
    folder = write_config(CONFIGS[name], tmp_path / "source")
    edit_json(folder, "config.json", lambda config: {k: v for k, v in config.items() if k != "quantization_config"})
    source, config = Source(Repo(folder), read_config(Repo(folder)), True), read_config(Repo(folder))
    recwarn.clear()  # of a model type that runs as its architecture
    truncate(config, 6)
    configs.write_source_config(config, source, tmp_path, dtype=torch.bfloat16, untied=False, stops=[7, 9])
    assert not [warning for warning in recwarn if warning.category is MoeParallelWarning]
    assert read_json(tmp_path).keys() >= read_json(folder).keys()
    assert "rope_parameters" in read_json(folder) or "rope_parameters" not in read_json(tmp_path)
    written = read_config(Repo(tmp_path))
    assert written.get_text_config().num_hidden_layers == 6
    assert configs.stop_tokens_of(written) in ([7, 9], [7])


def stream(source, layout, out):
    config = LoraConfig(r=3, target_modules="all-linear", modules_to_save=["norm"])
    model = randomize_adapters(load_model(source, layout, dtype=torch.float32, peft_config=config))
    save_pretrained(model, out, merge_lora=True)
    device = next(model.parameters()).device
    for merge_lora, expected in ((False, stored(source)), (True, stored(out))):
        found = dict(iter_hf_weights(model, merge_lora))
        assert {tensor.device for tensor in found.values()} == {device}
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
    on_one = dict(iter_hf_weights(model, dtype=torch.bfloat16, rank0_only=True))
    assert {tensor.device.type for tensor in on_one.values()} == {"meta" if dist.get_rank() else "cpu"}
    assert {key: (t.shape, t.dtype) for key, t in on_one.items()} == {
        key: (t.shape, torch.bfloat16) for key, t in stored(source).items()
    }


@pytest.mark.parametrize(
    ("name", "run", "ranks", "layout"),
    [
        ("qwen3_5", on_ranks, 2, Layout(2, split_experts=True)),
        slow("mixtral", on_ranks, 4, Layout(2, tensor=2)),
        pytest.param("old_qwen3", on_gpus, 2, Layout(2), marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_every_rank_gets_whole_tensors_under_the_sources_keys(release, tmp_path, name, run, ranks, layout):
    run(ranks, stream, release(name), layout, tmp_path)
    assert not torch.equal(logits(load_release(tmp_path)), logits(load_release(release(name))))


def most_held_in_a_stream(source):
    model, alive, held = load_model(source, dtype=torch.float32), weakref.WeakSet(), []
    for _, tensor in iter_hf_weights(model):
        alive.add(tensor.untyped_storage())
        held.append(len(alive))
    return max(held)


def test_the_stream_keeps_no_tensor(saved):
    # gloo's thread may not yet have let go of the one before.
    assert max(on_ranks(2, most_held_in_a_stream, saved("qwen3"))) <= 2


def stream_with_a_failure(source):
    model = load_model(source)
    failing = mock.patch.object(HFWeights, "read_whole", side_effect=OSError("planted"))
    with failing, pytest.raises(UsageError, match=r"planted \(rank 0\)"):
        dict(iter_hf_weights(model))
    with pytest.raises(UsageError, match="has no adapter"):
        iter_hf_weights(model, merge_lora=True)


def test_a_failure_in_the_stream_ends_it_on_all_ranks(release):
    on_ranks(2, stream_with_a_failure, release("qwen3_5"))
