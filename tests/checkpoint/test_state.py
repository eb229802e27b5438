"""`save_checkpoint` and `load_checkpoint`, and the folder that they write."""

import errno
import json
import random
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from examples import own_loop
from moe_parallel import Layout, UsageError, causal_lm_loss, load_checkpoint, load_model, save_checkpoint
from moe_parallel.checkpoint import folder, storage
from moe_parallel.checkpoint.values import decode, encode
from moe_parallel.data.batching.loader import collate
from tests.ranks import on_ranks
from tests.reference import make_examples, whole

EXTRA = {"step": 2, "tuple": (1, [2.5, None]), "$": {3: Counter({4: 2})}, "infinite": float("inf")}


def own_steps(source, path, degree, steps, resume):
    """The same batch on every rank, so that the layout does not change the gradient."""
    model = own_loop.build(source, degree) if degree else load_model(source, Layout(), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    extra = load_checkpoint(model, path, optimizer=optimizer, scheduler=scheduler) if resume else None
    for _ in range(steps):
        causal_lm_loss(model, collate(make_examples(4)))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    draws = [] if not resume else [torch.rand(()).item(), random.random(), np.random.rand()]
    save_checkpoint(model, path, optimizer=optimizer, scheduler=scheduler, extra=EXTRA)
    draws = draws or [torch.rand(()).item(), random.random(), np.random.rand()]
    with torch.no_grad():
        loss = float(causal_lm_loss(model, collate(make_examples(4)))[0])
    return loss, extra, draws, whole(optimizer.state[model.model.layers[0].mlp.experts.down_proj]["exp_avg"])


def test_a_users_own_loop_goes_on_at_another_layout(saved, tmp_path):
    [unbroken] = on_ranks(1, own_steps, saved("mixtral"), tmp_path / "unbroken", 1, 4, False)
    first = on_ranks(2, own_steps, saved("mixtral"), tmp_path / "latest", 2, 2, False)
    second = on_ranks(3, own_steps, saved("mixtral"), tmp_path / "latest", None, 2, True)
    assert second[0][:2] == (pytest.approx(unbroken[0], rel=1e-5), EXTRA)
    assert (second[0][3] - unbroken[3]).norm() < 1e-4 * unbroken[3].norm()
    assert [rank[2] for rank in second[:2]] == [rank[2] for rank in first]
    assert not set(second[2][2]) & {*first[0][2], *first[1][2]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latest", "unbroken"]


@pytest.fixture
def checkpoint(tmp_path):
    save_checkpoint(nn.Linear(3, 2), tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_any_damage_to_any_file_is_named(checkpoint, tmp_path):
    generator = random.Random(0)
    for file in (file for file in checkpoint.iterdir() if file.is_file()):
        content = file.read_bytes()
        places = [place for place in generator.sample(range(len(content)), 60) if content[place] not in b" "]
        flipped = [content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :] for place in places]
        for damaged in [None, b"", content[:-1], content + b"x", *flipped]:
            file.unlink(missing_ok=True) if damaged is None else file.write_bytes(damaged)
            with pytest.raises(UsageError, match=f"is damaged: {file.name}"):
                load_checkpoint(nn.Linear(3, 2), checkpoint)
        file.write_bytes(content)
    load_checkpoint(nn.Linear(3, 2), checkpoint)


def test_what_does_not_fit_is_refused(checkpoint, tmp_path):
    model = nn.Linear(3, 2)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/file").touch()
    for call, message in [
        (lambda: load_checkpoint(nn.Linear(4, 2), checkpoint), r"weight was \[2, 3\] and is \[2, 4\]"),
        (lambda: load_checkpoint(model, checkpoint, optimizer=torch.optim.SGD(model.parameters())), "no optimizer"),
        (lambda: load_checkpoint(model, tmp_path / "absent"), "does not exist"),
        (lambda: save_checkpoint(model, checkpoint, extra=model), "cannot hold a Linear"),
        (lambda: save_checkpoint(model, tmp_path / "other"), "holds something else"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    manifest = json.loads((checkpoint / folder.MANIFEST).read_text())
    (checkpoint / folder.MANIFEST).write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(UsageError, match="Upgrade"):
        load_checkpoint(model, checkpoint)


def test_a_crash_while_a_checkpoint_is_replaced_leaves_the_earlier_one(checkpoint):
    shutil.move(checkpoint, checkpoint.with_name(".replaced-checkpoint"))
    assert load_checkpoint(nn.Linear(3, 2), checkpoint) is None


def save_to_a_disk_that_fills(source, path):
    mock.patch.object(storage, "MAX_FILE_BYTES", 5000).start()
    save_checkpoint(model := load_model(source, Layout(), dtype=torch.float32), path, extra="first")
    save_file = folder.save_file

    def full(tensors, file):
        if dist.get_rank() == 1 and file.name.endswith("002.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, file)

    mock.patch.object(folder, "save_file", full).start()
    with pytest.raises(UsageError, match="the disk is full"):
        save_checkpoint(model, path, extra="second")
    return load_checkpoint(model, path)


def test_a_full_disk_on_one_rank_is_told_to_all_and_loses_nothing(saved, tmp_path):
    assert on_ranks(2, save_to_a_disk_that_fills, saved("mixtral"), tmp_path / "checkpoint") == ["first"] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


def test_values_come_back_from_json_as_they_were():
    value = decode(json.loads(json.dumps(encode([EXTRA, torch.tensor([1.5], dtype=torch.bfloat16)]))))
    assert value == [EXTRA, torch.tensor([1.5])]
    assert (type(value[0]["$"][3]), value[1].dtype) == (Counter, torch.bfloat16)
