"""Ranks that were started for different runs are refused by name, and a failure on one rank ends all."""

import contextlib
import io
import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from moe_parallel import Layout, UsageError, load_model, save_checkpoint, save_pretrained
from moe_parallel.checkpoint import folder
from moe_parallel.cli import args
from moe_parallel.distributed import agreement, gather
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.export import save as export
from moe_parallel.export import weights as exported
from moe_parallel.options.run import Options
from moe_parallel.pretrained import weights as hf_weights
from moe_parallel.pretrained.repo import Repo
from moe_parallel.train.launch import ranks as launch
from moe_parallel.train.run import run
from tests.lora.stock import stock_config
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows
from tests.train.resuming import history, names, weights


def enter_own_node(scratch, source):
    """Each rank is a node, with the model and the data in a working folder of its own."""
    os.environ.update(GROUP_RANK=str(dist.get_rank()), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    (node := scratch / f"node{dist.get_rank()}").mkdir()
    os.chdir(node)
    os.environ["MOE_PARALLEL_CACHE"] = str(node / "cache")
    shutil.copytree(source, "model")
    write_rows(Path("rows"))


@contextlib.contextmanager
def changed_on_node_1(path, change):
    before = Path(path).read_bytes()
    if dist.get_rank():
        change(Path(path))
    yield
    Path(path).write_bytes(before)


def change_one_weight(path):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[max(tensors)].view(-1)[5] += 1e-3
    save_file(tensors, path)


def change_config(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))


def nodes_that_differ(source, scratch):
    enter_own_node(scratch, source)
    rank, out = dist.get_rank(), scratch / "out"
    job("model", "rows", scratch / "adapter", "--use_lora all --max_steps 1")
    dist.barrier()
    shutil.copytree(scratch / "adapter", "adapter")
    Path("template.jinja").write_text("{{ messages }}")

    def refused(difference, extra=""):
        with pytest.raises(UsageError, match=f"The ranks differ in {difference}.* on rank 0, and .* on rank 1"):
            job("model", "rows", out, extra)

    refused("--learning_rate: 0.1", f"--learning_rate {0.1 + rank}")
    refused("--seed", f"--seed {rank}")
    refused("--max_steps", "--max_steps 3" if rank else "")
    refused("--eval_data_path", "--eval_data_path rows" if rank else "")
    for library in (torch, transformers):
        with mock.patch.object(agreement, library.__name__, mock.Mock(wraps=library, __version__=str(rank))):
            refused(f"the version of {library.__name__}")
    with mock.patch.object(agreement, "source_fingerprint", lambda: rank):
        refused("the version of moe_parallel")
    for path, change, difference, extra in [
        ("model/model.safetensors", change_one_weight, "the model's weights", ""),
        ("model/config.json", change_config, "the model config's rms_norm_eps", ""),
        ("adapter/adapter_model.safetensors", change_one_weight, "the adapter's", "--adapter_name_or_path adapter"),
        ("rows", lambda path: write_rows(path, EXAMPLES[1:]), "the data", ""),
        ("template.jinja", lambda path: path.write_text("x"), "--chat_template", "--chat_template template.jinja"),
    ]:
        with changed_on_node_1(path, change):
            refused(difference, extra)
    with (
        changed_on_node_1("model/model.safetensors", change_one_weight),
        pytest.raises(UsageError, match="The ranks differ in the model's weights"),
    ):
        load_model("model", Layout(expert=2))
    assert not out.exists()


def test_a_difference_between_nodes_is_refused_by_name(saved, tmp_path):
    on_ranks(2, nodes_that_differ, saved("mixtral"), tmp_path)


def nodes_that_agree(source, scratch):
    common = f"{EXACT} --max_steps 2 --expert_degree 2 --learning_rate 1e-3"
    job(source, scratch / "rows", scratch / "one-node", common)
    enter_own_node(scratch, source)
    rank = dist.get_rank()
    model, rows = (Path(name).rename(f"{name}{rank}") for name in ("model", "rows"))
    job(model, rows, scratch / "other-paths", common)

    if rank == 0:
        Path("corpus/chat").mkdir(parents=True)
        shutil.copy(rows, "corpus/chat/rows.jsonl")
        rows.rename("data.json")
    job(model, "corpus/chat", scratch / "like-a-hub-name", common)
    with (
        mock.patch("moe_parallel.train.model.trainable.DEFAULT_MODEL", source),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as notices,
    ):
        run(args.parse(Options, f"{common} --output_dir {scratch}/data-on-0".split()), join_process_group())
    assert "demonstration" not in notices.getvalue()


def test_paths_may_differ_and_rank_0_alone_needs_the_default_data(saved, tmp_path):
    write_rows(tmp_path / "rows")
    on_ranks(2, nodes_that_agree, saved("mixtral"), tmp_path)
    for name in ("other-paths", "like-a-hub-name", "data-on-0"):
        assert history(tmp_path / name) == history(tmp_path / "one-node")
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "one-node"), rtol=0, atol=0)


def test_the_fingerprint_covers_all_of_a_small_model_and_samples_a_large_one_by_size(tmp_path):
    def fingerprint(changed):
        tensors = {str(number): torch.zeros(4) for number in range(300)} | {"table": torch.zeros(2**20)}
        tensors["table"][changed] = 1
        save_file(tensors, tmp_path / "model.safetensors")
        return hf_weights.HFWeights(Repo(tmp_path)).fingerprint()

    assert len({fingerprint(place) for place in ([], 2**18, 2**18 + 1)}) == 3
    with mock.patch.object(hf_weights, "_FINGERPRINT_BYTES", 2**20):
        assert fingerprint([]) == fingerprint(2**18) != fingerprint(2**16)


def truncated_on_two_nodes(model, scratch):
    enter_own_node(scratch, model)
    index = json.loads(Path("model/model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for key, file in index.items() if ".layers." not in key or ".layers.0." in key}
    unneeded = set(index.values()) - needed
    for file in unneeded:
        Path("model", file).unlink()
    job("model", "rows", scratch / "out", "--truncate_model_for_debug 1 --max_steps 1")
    return unneeded


def test_a_truncated_model_needs_no_file_of_its_later_layers(saved, tmp_path):
    assert on_ranks(2, truncated_on_two_nodes, saved("qwen3"), tmp_path)[0]


def failing(owner, name, rank, call):
    """Make that call of a function raise on one rank."""
    real, calls = getattr(owner, name), iter(range(10**6))

    def function(*args, **kwargs):
        if next(calls) == call and dist.get_rank() == rank:
            raise RuntimeError("planted")
        return real(*args, **kwargs)

    return mock.patch.object(owner, name, function)


def failing_saves(source, out):
    model = load_model(source, Layout(expert=2), dtype=torch.float32)
    adapted = load_model(source, Layout(expert=2), peft_config=stock_config(load_plain(source), "all"))
    save_pretrained(model, out)
    before = weights(out)
    for saved_model, owner, name, rank, call in [
        (model, exported, "require_finite", 0, 3),  # inside the generator of tensors
        (model, gather, "local", 1, 3),
        (model, gather, "local", 2, 0),
        (model, export, "_write_configs", 0, 0),
        (model, export, "publish", 0, 0),
        (adapted, gather, "local", 0, 3),
        (adapted, gather, "local", 3, 3),
    ]:
        with failing(owner, name, rank, call), pytest.raises(UsageError, match=rf"written .*planted \(rank {rank}\)"):
            save_pretrained(saved_model, out)
    for rank in (0, 3):
        with failing(folder, "save_file", rank, 0), pytest.raises((UsageError, RuntimeError), match="planted"):
            save_checkpoint(model, out / "checkpoint")
    dist.barrier()
    torch.testing.assert_close(weights(out), before, rtol=0, atol=0)
    assert names(out) == []


def test_a_failure_on_one_rank_ends_an_export_or_a_save_on_all_with_its_cause(saved, tmp_path):
    on_ranks(4, failing_saves, saved("mixtral"), tmp_path / "out")


def leaving_during_the_export(source, data, out, how):
    real, calls = gather.local, iter(range(10**6))

    def local(tensor):
        if dist.get_rank() == 1 and next(calls) == 3:
            while how == "stuck" and not (out / "done").exists():
                time.sleep(0.1)
            raise SystemExit
        return real(tensor)

    try:
        with mock.patch.object(gather, "local", local):
            job(source, data, out, "--max_steps 1 --expert_degree 2 --ddp_timeout 10")
    except SystemExit:
        return None
    except Exception as error:
        (out / "done").touch()
        return launch.explain(error)


@pytest.mark.parametrize(
    ("how", "message"),
    [("gone", "lost its connection to another rank"), pytest.param("stuck", "timed out", marks=pytest.mark.slow)],
)
def test_a_rank_that_stops_during_the_export_ends_the_others(saved, tmp_path, how, message):
    arguments = saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", how
    assert message in on_ranks(2, leaving_during_the_export, *arguments, end=False)[0]
    assert not weights(tmp_path / "out")
