"""Each family passes `verify` or is refused with a reason, and docs/models.md says which."""

import pytest

from tests.families import check_exports, check_family, find_families, table_row
from tests.paths import ROOT

PROMISED = """mixtral qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text deepseek_v2 deepseek_v3 glm4_moe gpt_oss olmoe
granitemoe phimoe ernie4_5_moe minimax_m2 nemotron_h""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "nemotron_h")) for name in find_families()]
)
def test_a_family_is_right_or_refused(name):
    results, page = check_family(name), (ROOT / "docs/models.md").read_text()
    if name in PROMISED:
        assert (results["experts"], results["LoRA"]) == ("passes", "passes")
    assert table_row(name, results) in page, "`python -m tests.families` prints the table for docs/models.md"


def test_the_search_finds_the_promised_families():
    assert set(PROMISED) <= set(find_families())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "lara_mini")) for name in find_families()]
)
def test_a_familys_export_is_its_source_and_its_per_expert_adapter_adds_up_by_name(name):
    check_exports(name)
