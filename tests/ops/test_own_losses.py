"""The two losses of docs/own-losses.md compile whole, and are short."""

import pytest
import torch

from tests.test_docs import ROOT, examples


@pytest.mark.parametrize(
    ("name", "inputs"), [("dense_loss", ["logits", "distances", "points"]), ("detr_loss", ["logits", "boxes"])]
)
def test_the_example_compiles_as_one_graph(name, inputs):
    page, blocks = {}, examples(ROOT / "docs/own-losses.md")
    exec("\n".join(blocks), page)
    assert all(block.count("\n") < 30 for block in blocks)
    arguments = [page[each].detach().requires_grad_(each != "points") for each in inputs]

    def outcome(function):
        loss = function(*arguments, *page["truth"])
        return loss, *torch.autograd.grad(loss, arguments[:2])

    expected = outcome(page[name])
    assert all(each.any() for each in expected)
    torch.testing.assert_close(outcome(torch.compile(page[name], fullgraph=True, backend="aot_eager")), expected)
