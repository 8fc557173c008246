import pytest
import torch

from fastdet import ops
from fastdet.cli.main import main
from fastdet.diagnostics import check_ops, checks
from fastdet.diagnostics.cases import BOX_CASES, FEATURE_CASES


def test_every_op_agrees_with_its_reference(backend):
    assert [outcome for outcome in check_ops(backend.device) if not outcome.passed] == []


def test_every_op_has_a_case():
    references = {name for name in dir(ops.reference) if callable(getattr(ops, name, None)) and name.islower()}
    assert {name.split(",")[0] for name in BOX_CASES | FEATURE_CASES} == {name for name in references if name[0] != "_"}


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
    assert failed == {"nms", "complete_box_iou_loss", "roi_align", "upsample_concat", "training"}


def test_a_wrong_gradient_fails_the_training_step(monkeypatch):
    join = ops.upsample_concat

    def spoilt(maps):
        return join([x + (x - x.detach()) * (x.dtype == torch.float32) for x in maps])

    monkeypatch.setattr(ops, "upsample_concat", spoilt)
    monkeypatch.setattr(checks, "FEATURE_CASES", {})
    assert [outcome.name for outcome in check_ops(checks.CPU) if not outcome.passed] == ["training step, float32"]


def test_replays_are_compared_with_plain_calls(stand_in_gpu):
    assert all(torch.equal(*pair) for pair in checks.replay_pairs(checks.CPU))
    stand_in_gpu.replays_stale = True
    assert not all(torch.equal(*pair) for pair in checks.replay_pairs(checks.CPU))
