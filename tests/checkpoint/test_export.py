import json
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GenerationConfig

from moe_parallel import Layout, UsageError, causal_lm_loss, load_model, parallelize, save_pretrained, shard_moe
from moe_parallel.data.batching.loader import collate
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.shards import local
from moe_parallel.export import writer
from tests import tiny_models
from tests.checkpoint.reading import load_strictly
from tests.ranks import on_ranks
from tests.reference import load_plain, make_examples
from tests.releases import stored


def double_and_save(folder, out, layout, how="load_model", **options):
    if how == "load_model":
        model = load_model(folder, layout, dtype=torch.float32, **options)
    elif how == "parallelize":
        model = parallelize(load_plain(folder), layout)
    else:
        shard_moe(model := load_plain(folder), ep_size=layout.expert)
    with torch.no_grad():
        for parameter in model.parameters():
            local(parameter).mul_(2)
        causal_lm_loss(model, collate(make_examples(1)))
    save_pretrained(model, out, max_shard_bytes=30_000)


@pytest.mark.parametrize(
    ("name", "ranks", "layout", "how"),
    [
        ("mixtral", 4, Layout(2), "load_model"),
        ("qwen2", 4, Layout(4), "load_model"),
        ("qwen3", 4, Layout(2, replicate=2), "load_model"),
        ("granite", 3, Layout(1), "load_model"),
        ("dense", 2, Layout(), "load_model"),
        ("gpt_oss", 2, Layout(1), "load_model"),
        ("granite", 2, Layout(2), "parallelize"),
        ("mixtral", 4, Layout(2), "shard_moe"),
    ],
)
def test_the_export_has_the_sources_keys_and_every_ranks_weights(saved, tmp_path, name, ranks, layout, how):
    on_ranks(ranks, double_and_save, saved(name), tmp_path, layout, how)
    torch.testing.assert_close(stored(tmp_path), {key: 2 * value for key, value in stored(saved(name)).items()})
    model = load_strictly(tmp_path)
    assert model.config.architectures == [type(model).__name__]
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny_models.CHAT_TEMPLATE
    assert len(list(tmp_path.glob("*.safetensors"))) > 1


def test_fused_keys_an_unloaded_head_and_the_generation_config_come_back(tmp_path):
    source = Path(tiny_models.save(tiny_models.build("mixtral"), tmp_path / "source", save_original_format=False))
    save_file(stored(source) | {"mtp.head.weight": torch.arange(6.0)}, source / "model.safetensors")
    (source / "generation_config.json").write_text(json.dumps({"temperature": 0.3, "eos_token_id": [1, 3]}))
    on_ranks(2, double_and_save, source, tmp_path / "out", Layout())
    assert stored(tmp_path / "out").keys() == stored(source).keys()
    assert stored(tmp_path / "out")["mtp.head.weight"].tolist() == list(range(6))
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [1, 3]


@pytest.mark.parametrize(("name", "layers"), [("qwen3", 2), ("qwen2", 1)])
def test_a_truncated_model_replaces_an_earlier_export(saved, tmp_path, name, layers):
    shutil.copytree(saved("mixtral"), tmp_path, dirs_exist_ok=True)
    on_ranks(2, double_and_save, saved(name), tmp_path, Layout(), num_layers=layers)
    assert len(load_strictly(tmp_path).model.layers) == layers


def test_the_writer_holds_one_shard_at_a_time(tmp_path):
    alive, most = weakref.WeakSet(), []

    def tensors():
        for number in range(20):
            most.append(len(alive))
            alive.add(tensor := torch.full((100,), float(number)))
            yield str(number), tensor

    writer.write_shards(tensors(), tmp_path, max_shard_bytes=1200)
    assert max(most) == 3
    assert {key: int(value[0]) for key, value in stored(tmp_path).items()} == {str(n): n for n in range(20)}


def save_on_a_full_disk(folder, out):
    def fail(*args, **options):
        raise OSError("No space left on device")

    mock.patch.object(writer, "save_file", fail).start()
    with pytest.raises(UsageError, match="No space left"):
        double_and_save(folder, out, Layout())


def test_a_failed_export_raises_on_all_ranks_and_leaves_the_earlier_one(saved, tmp_path):
    shutil.copytree(saved("dense"), tmp_path, dirs_exist_ok=True)
    on_ranks(2, save_on_a_full_disk, saved("mixtral"), tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {file.name for file in Path(saved("dense")).iterdir()}
    load_strictly(tmp_path)


def most_held_in_an_export(folder, out):
    model, fetch, alive, held = load_model(folder, dtype=torch.float32), Gatherer.fetch, weakref.WeakSet(), []

    def counting(*args):
        alive.add((tensor := fetch(*args)).untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive))
        return tensor

    mock.patch.object(Gatherer, "fetch", counting).start()
    save_pretrained(model, out, max_shard_bytes=4000)
    return max(held) / (4 * model.num_parameters())


def test_no_rank_gathers_the_whole_model(saved, tmp_path):
    assert max(on_ranks(2, most_held_in_an_export, saved("sixty"), tmp_path)) < 0.15
