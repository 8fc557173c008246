import numpy as np
import pytest
import torch
from rich.console import Console

from fastdet.data import open_dataset, read_image
from fastdet.evaluation import evaluate, evaluation_table, save_plots
from fastdet.evaluation.plots import class_ap_figure, precision_recall_figure
from fastdet.fonts import drawable
from tests.data.samples import coco_json, write

NAMES = ["$\\bad{$", "[/bold]", "_hidden", ":cat:", "猫"]


@pytest.fixture
def evaluation(tmp_path):
    """The first class has one of its two objects found; the others have none."""
    content = coco_json("ab", [(name, [0, 0, 9, 9]) for name in NAMES])
    found = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "scores": torch.ones(1), "labels": torch.tensor([0])}
    detections = [found, found | {"boxes": found["boxes"] + 20}]
    return evaluate(open_dataset(write(tmp_path / "set.json", content)), detections, coco=False)


def test_the_table_shows_names_as_they_are(evaluation, capsys):
    Console(width=100).print(evaluation_table(evaluation))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows if row[1:2] == ["2"]] == NAMES
    assert ["all", "10", "-", "-", "-", "0.109", "0.100"] in rows


def test_the_plots_draw_the_scores_under_their_names(evaluation):
    curves, bars = precision_recall_figure(evaluation), class_ap_figure(evaluation).axes[0]
    assert np.mean(curves.axes[0].lines[0].get_ydata()) == pytest.approx(0.5, abs=0.01)
    assert [bar.get_width() for bar in bars.patches] == [0.5, 0, 0, 0, 0]
    for texts in (curves.legends[0].get_texts()[:-1], bars.get_yticklabels()):
        assert [text.get_text().split()[0] for text in texts] == [drawable(name)[0] for name in NAMES]


@pytest.mark.filterwarnings("error")  # matplotlib only warns when it draws a box in place of a character
def test_saving_draws_every_character_and_keeps_earlier_plots(evaluation, tmp_path):
    write(tmp_path / "class_ap.png", "mine")
    paths = save_plots(evaluation, tmp_path)
    assert [path.name for path in paths] == ["precision_recall.png", "class_ap-2.png"]
    assert all(read_image(path).float().std() > 10 for path in paths)


def test_a_character_that_no_font_has_becomes_an_escape():
    assert drawable("café \U0010fffd")[0] == "café \\U0010fffd"
