"""What a release has offered is still there. released_api.json was made by release 0.1.0, and is only added to."""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import operator

import pytest

from moe_parallel.cli import app
from tests.paths import ROOT
from tests.ranks import on_ranks
from tests.train.jobs import job, write_rows

RELEASED = json.loads((ROOT / "tests/released_api.json").read_text())
ON_TRL = ("MoESFTTrainer", "MoEDPOTrainer", "MoEKTOTrainer", "MoEGRPOTrainer", "MoEDistillationTrainer")
# These give the same gradients sooner. The released values still mean what they did.
NEWER_DEFAULTS = {"torch_compile": "'auto'", "balance_experts": "'auto'"}
# These can now tell a value that is named from none. CHANGELOG.md says what follows from that.
NEWER_DEFAULTS |= {"lora_dropout": "None", "max_seq_length": "None"}
NEWER_PARAMETERS = {"moe_parallel:load_model": {"dtype": "None"}}


def signature_of(value):
    """Each parameter's name, kind and default. None for what cannot be called, or has no signature."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def test_every_name_is_exported_and_takes_its_arguments():
    for path, released in RELEASED["signatures"].items():
        module_name, _, name = path.partition(":")
        if name.startswith(ON_TRL) and importlib.util.find_spec("trl") is None:
            continue
        module = importlib.import_module(module_name)
        assert name.partition(".")[0] in [*module.__all__, *ON_TRL], path
        now = signature_of(operator.attrgetter(name)(module))
        if released is None:
            continue
        newer = NEWER_PARAMETERS.get(path, {})
        released = [[name, kind, newer.get(name, default)] for name, kind, default in released]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter[1]]
        assert now[: len(positional)] == positional, path
        assert all(parameter in now for parameter in released), path
        assert all(default is not None for *key, default in now if [*key, default] not in released), path


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_command_has_its_flags_and_their_defaults(command):
    released = RELEASED["flags"][command] | (RELEASED["flags"]["train"] if command not in ("export", "report") else {})
    now = {field.name: repr(field.default) for field in dataclasses.fields(app._COMMANDS[command][0])}
    assert {name: NEWER_DEFAULTS.get(name, default) for name, default in released.items()}.items() <= now.items()


def test_a_run_logs_every_metric(saved, tmp_path):
    extra = "--shuffle False --max_steps 2 --router_aux_loss_coef 0.1 --save_model False"
    data = write_rows(tmp_path / "rows")  # whose second example has no target
    [(lines, _)] = on_ranks(1, job, saved("mixtral"), data, tmp_path / "out", f"{extra} --eval_data_path {data}")
    assert set(RELEASED["metrics"]) <= {key for line in lines for key in line}
