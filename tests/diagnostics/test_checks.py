import pytest
import torch

from fastdet import ops
from fastdet.cli.main import main
from fastdet.diagnostics import check_ops
from fastdet.diagnostics.cases import BOX_CASES, FEATURE_CASES


def test_every_op_agrees_with_its_reference(backend):
    assert [outcome for outcome in check_ops(backend.device) if not outcome.passed] == []


def test_every_op_has_a_case():
    twins = {name for name in dir(ops.reference) if callable(getattr(ops, name, None)) and name.islower()}
    assert {name.split(",")[0] for name in BOX_CASES | FEATURE_CASES} == {name for name in twins if name[0] != "_"}


def test_a_wrong_index_value_nan_or_gradient_fails_the_command(monkeypatch, capsys):
    def spoil(name, change):
        op = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *args, **kwargs: change(op(*args, **kwargs)))

    spoil("nms", lambda keep: keep.flip(0))
    spoil("complete_box_iou_loss", lambda loss: loss * 1.001)
    spoil("roi_align", lambda output: output * torch.nan)
    spoil("upsample_concat", lambda output: output + (output - output.detach()))
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--device", "cpu"])
    failed = {line.split()[2].rstrip(",") for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")}
    assert failed == {"nms", "complete_box_iou_loss", "roi_align", "upsample_concat"}
