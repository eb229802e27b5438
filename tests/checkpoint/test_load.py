import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_parallel import Layout, UsageError, load_model
from moe_parallel.distributed.shards import local
from moe_parallel.pretrained import load, weights
from tests import tiny_models
from tests.ranks import on_ranks
from tests.reference import load_plain, whole


def load_and_count(folder, layout):
    """Count the elements that are taken from the files."""
    taken, safe_open = [], weights.safe_open

    class Counted:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            assert name != "get_tensor"
            return getattr(self.inner, name)

        def __enter__(self):
            return Counted(self.inner.__enter__())

        def __exit__(self, *error):
            return self.inner.__exit__(*error)

        def get_slice(self, key):
            return Counted(self.inner.get_slice(key))

        def __getitem__(self, index):
            taken.append(self.inner[index].numel())
            return self.inner[index]

    mock.patch.object(weights, "safe_open", lambda *args, **options: Counted(safe_open(*args, **options))).start()
    model = load_model(folder, layout, dtype=torch.float32)
    assert sum(taken) == sum(local(parameter).numel() for parameter in model.parameters())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    return {name: whole(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_each_rank_reads_only_its_own_slices(saved, family):
    plain = load_plain(saved(family))
    expected = {name: tensor.detach() for name, tensor in (*plain.named_parameters(), *plain.named_buffers())}
    actual = on_ranks(4, load_and_count, saved(family), Layout(expert=2))[-1]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def correction_bias(folder):
    model = load_model(folder, dtype=torch.bfloat16)
    return model.model.layers[1].mlp.gate.e_score_correction_bias, model.model.rotary_emb.inv_freq.dtype


def test_what_the_model_keeps_in_fp32_is_not_rounded(saved):
    bias, rotary_dtype = on_ranks(2, correction_bias, saved("deepseek"))[0]
    assert torch.equal(bias, load_plain(saved("deepseek")).model.layers[1].mlp.gate.e_score_correction_bias)
    assert bias.dtype == rotary_dtype == torch.float32


EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
NORM = "model.norm.weight"


def edit_weights(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


DAMAGE = [
    (edit_weights(lambda t: t.pop(NORM)), "no weights for model.norm.weight"),
    (edit_weights(lambda t: t.pop(EXPERT)), "stored for 3 experts, and the model has 4"),
    (edit_weights(lambda t: t.update({NORM: torch.ones(5)})), r"stored as \[5\], and the model needs \[24\]"),
    (
        edit_weights(lambda t: t.update({EXPERT: t[EXPERT].T.contiguous()})),
        r"experts.2.w3.weight is stored as \[24, 12\]",
    ),
    (edit_weights(lambda t: t.update({EXPERT: t[EXPERT].to(torch.float8_e4m3fn)})), "is quantized .*F8_E4M3"),
    (edit_config(quantization_config={"quant_method": "gptq"}), "is quantized .*gptq"),
    (edit_config(tie_word_embeddings=True), "stores different values"),
    (edit_config(model_type="mystery", architectures=["MysteryForCausalLM"]), "has built in"),
    (cut_short, "model.safetensors is damaged"),
    (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
    (lambda folder: (folder / "config.json").write_text("{"), "cannot be read"),
    (shutil.rmtree, "is not a folder with a config.json"),
]


def load_damaged(original, scratch):
    mock.patch.object(load, "read_box", None).start()  # every refusal comes before a weight is read
    for number, (damage, message) in enumerate(DAMAGE):
        folder = Path(shutil.copytree(original, scratch / str(number)))
        damage(folder)
        with pytest.raises(UsageError, match=message):
            load_model(folder)


def test_a_checkpoint_that_does_not_fit_is_refused(saved, tmp_path):
    on_ranks(1, load_damaged, saved("mixtral"), tmp_path)


def count_openings(folder):
    with mock.patch.object(weights, "safe_open", wraps=weights.safe_open) as safe_open:
        load_model(folder, Layout(expert=1))
    return safe_open.call_count


def test_a_file_of_many_small_tensors_is_opened_once(saved):
    assert on_ranks(1, count_openings, saved("sixty")) == [1]
