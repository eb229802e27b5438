"""A model's state is found through any wrapper, and holds nothing that belongs to one wrapper."""

import torch
from torch import nn

from moe_parallel import Layout, causal_lm_loss, parallelize
from moe_parallel.state import get_state
from tests.ranks import on_ranks
from tests.reference import load_plain


def layouts_in_wrappers(folder):
    backbone = parallelize(load_plain(folder).model, Layout(expert=2))
    student = parallelize(load_plain(folder), Layout(expert=2))
    wrappers = nn.ModuleList([backbone, nn.Linear(24, 1)]), nn.ModuleList([load_plain(folder), student])
    return [get_state(wrapper).layout for wrapper in wrappers]


def test_the_sharded_model_in_a_users_module_is_found(saved):
    assert on_ranks(2, layouts_in_wrappers, saved("mixtral"))[0] == [Layout(expert=2)] * 2


class Sharpened(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.config, self.get_output_embeddings = model, model.config, model.get_output_embeddings

    def forward(self, **inputs):
        output = self.model(**inputs)
        output.logits = 8 * output.logits
        return output


def test_a_wrapper_that_scales_the_logits_has_a_loss_of_its_own(saved):
    model, ids = load_plain(saved("mixtral")), torch.arange(2, 12)[None]
    for module in (model, Sharpened(model)):
        expected = nn.functional.cross_entropy(module(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="sum")
        torch.testing.assert_close(causal_lm_loss(module, {"input_ids": ids, "labels": ids})[0], expected)
