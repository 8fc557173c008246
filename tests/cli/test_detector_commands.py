"""train, eval, detect and heatmap, as a user runs them."""

import json
import shutil
import signal

import pytest
import torch

import fastdet
from fastdet.cli.progress import ProgressBar
from fastdet.cli.train_report import TrainingReport
from fastdet.data import list_images, read_image
from fastdet.drawing import draw_detections
from fastdet.errors import FastdetError
from fastdet.inference.batching import predict_each
from fastdet.interop.coco import COCO_CLASSES
from fastdet.loading import category_ids
from tests.training import toy

pytestmark = pytest.mark.usefixtures("toy_model")

TRAIN = ["train", toy.NAME, "--data", "demo", "--subset", 5, "--val-fraction", 0.4, "--steps", 4, "--workers", 0]
LEARNT = ["--data", "demo", "--split", "train", "--subset", 4]


@pytest.fixture(scope="module")
def learnt():
    return toy.sets(4)[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory, toy_model, learnt):
    """A detector that knows four images well."""
    folder = tmp_path_factory.mktemp("run")
    overrides = {"steps": 60, "lr": 0.02, "augmentation": "none", "validations": 1}
    toy.train(folder, (learnt, learnt), overrides=overrides)
    return folder


def scores(cli, *arguments):
    result = cli("eval", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_train_checks_the_data_records_every_option_and_reports_scores(cli, tmp_path):
    result = cli(*TRAIN, "--out", tmp_path, "--fog", 0.5, "--set", "nms=linear", "--rename", "circle=[red]o[/x]")
    assert result.code == 0, result.err
    assert "Training: 3 images" in result.out and "[red]o[/x]" in result.out and "best.safetensors" in result.out
    assert "Step 4: AP50" in result.err
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["settings"]["fog"], record["config"]["nms"], record["origin"]["subset"]) == (0.5, "linear", 5)
    assert fastdet.load(tmp_path).class_names[0] == "[red]o[/x]"


def test_ctrl_c_says_how_to_resume(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TrainingReport, "stepped", lambda *_: signal.raise_signal(signal.SIGINT))
        stopped = cli(*TRAIN, "--out", tmp_path)
    assert stopped.code != 0 and "--resume" in stopped.err
    resumed = cli(*TRAIN, "--out", tmp_path, "--resume")
    assert resumed.code == 0 and "resuming after step 1" in resumed.err


def test_weights_start_a_run_on_other_classes(cli, run, tmp_path):
    assert cli(*TRAIN, "--out", tmp_path, "--weights", run, "--classes", "square").code == 0
    old, new = fastdet.load(run), fastdet.load(tmp_path)
    assert new.class_names == ["square"]
    assert torch.equal(new.backbone.first[0].weight, old.backbone.first[0].weight)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_an_eta_in_a_terminal_and_in_a_log(capsys, monkeypatch, terminal):
    monkeypatch.setattr("fastdet.cli.progress._LOG_SECONDS", 0)
    with ProgressBar() as bar:
        bar.console.is_interactive = bar.console._force_terminal = terminal
        bar.start("Step", 10, done=4)
        bar.update(5, "loss [/1]")
    assert "loss [/1]  ETA 0:00:" in capsys.readouterr().err


def test_eval_agrees_with_the_runs_validation_and_prints_a_table(cli, run, tmp_path):
    figures, (validated,) = scores(cli, run, *LEARNT), json.loads((run / "validation.json").read_text())
    for name in ("ap", "ap50", "voc07_map", "voc12_map"):
        assert 0.1 < figures[name] == pytest.approx(validated[name], abs=1e-3)
    assert scores(cli, run, *LEARNT, "--iou", 0.999)["voc12_map"] < figures["voc12_map"]
    table = cli("eval", run, *LEARNT, "--plots", tmp_path)
    assert "triangle" in table.out and f"{figures['ap50']:.3f}" in table.out
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"precision_recall.png", "class_ap.png"}


def test_fog_is_seeded_and_dehazing_follows_it(cli, run):
    variants = [], ["--fog"], ["--fog"], ["--fog", "--seed", 1], ["--fog", "--dehaze", "dcp"]
    clear, foggy, again, other, dehazed = (json.dumps(scores(cli, run, *LEARNT, *extra)) for extra in variants)
    assert foggy == again
    assert len({clear, foggy, other, dehazed}) == 4


def test_eval_of_a_results_file_gives_pycocotools_answer(cli, shared_data):
    folder = shared_data / "map/coco"
    figures = scores(cli, "--data", folder / "truth.json", "--detections", folder / "detections.json")
    assert (figures["ap"], figures["ap50"]) == pytest.approx((0.503647, 0.696973), abs=1e-6)


@pytest.mark.parametrize("extra", [[], ["--dehaze", "dcp"]])
def test_what_detect_writes_scores_as_the_checkpoint_does(cli, run, learnt, tmp_path, extra):
    images = [record.image for record in learnt.records]
    assert cli("detect", run, *images, "--out", tmp_path, *extra).code == 0
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"detections.json", *(image.name for image in images)}
    from_file = scores(cli, "--detections", tmp_path / "detections.json", *LEARNT)
    assert from_file["ap"] == pytest.approx(scores(cli, run, *LEARNT, *extra)["ap"], abs=1e-3)


def test_detect_keeps_the_data_sets_ids(cli, run, learnt, tmp_path):
    record = learnt.records[0]
    assert cli("detect", run, record.image, "--out", tmp_path, "--data", "demo", "--no-draw").code == 0
    (file,) = tmp_path.iterdir()
    rows, ids = json.loads(file.read_text()), dict(zip(learnt.class_names, learnt.category_ids, strict=True))
    everything = {known.image: known.id for known in fastdet.data.open_dataset("demo").records}
    assert {row["image_id"] for row in rows} == {everything[record.image]}
    assert all(row["category_id"] == ids[row["category_name"]] for row in rows)
    assert category_ids(run, learnt.class_names) == learnt.category_ids
    assert category_ids("ssd300-coco", list(COCO_CLASSES))[10:13] == [11, 13, 14]


def test_detect_overwrites_neither_its_inputs_nor_its_results(cli, run, tmp_path):
    inputs = [tmp_path / "photo.jpg", tmp_path / "other/photo.jpg"]
    inputs[1].parent.mkdir()
    for source, path in zip(list_images(["demo"]), inputs, strict=False):
        shutil.copy(source, path)
    for added in (3, 3):
        before = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")}
        assert cli("detect", run, *inputs, "--out", tmp_path).code == 0
        assert all(path.read_bytes() == content for path, content in before.items())
        assert len(list(tmp_path.rglob("[!.]*.*"))) == len(before) + added
    assert len({row["image_id"] for row in json.loads((tmp_path / "detections.json").read_text())}) == 2


def test_an_unreadable_image_fails_detect_but_not_the_other_images(cli, run, learnt, tmp_path):
    (tmp_path / "bad.jpg").write_text("no picture")
    good = learnt.records[0].image
    result = cli("detect", run, tmp_path / "bad.jpg", good, "--out", tmp_path / "out")
    assert result.code == 1 and "bad.jpg" in result.err
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {good.name, "detections.json"}
    assert {row["file_name"] for row in json.loads((tmp_path / "out/detections.json").read_text())} == {str(good)}


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("float16", torch.float16)])
def test_detect_and_eval_run_in_the_dtype_asked_for(cli, run, learnt, tmp_path, monkeypatch, name, dtype):
    used, optimize = [], toy.Toy.optimize
    monkeypatch.setattr(toy.Toy, "optimize", lambda model, dtype: used.append(dtype) or optimize(model, dtype))
    assert cli("detect", run, learnt.records[0].image, "--out", tmp_path, "--dtype", name).code == 0
    half, full = scores(cli, run, *LEARNT, "--dtype", name), scores(cli, run, *LEARNT)
    assert used == [dtype, dtype, torch.float32] and half["ap50"] == pytest.approx(full["ap50"], abs=0.1)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), FastdetError("cannot write it")], ids=["ctrl-c", "drawing"])
def test_the_json_holds_the_images_done_whatever_stops_a_drawing(cli, run, learnt, tmp_path, monkeypatch, error):
    def write_image(picture, path):
        sizes.append(len({row["file_name"] for row in json.loads((tmp_path / "detections.json").read_text())}))
        if len(sizes) == 2:
            raise error

    sizes = []
    monkeypatch.setattr("fastdet.data.write_image", write_image)
    assert cli("detect", run, *(record.image for record in learnt.records), "--out", tmp_path).code != 0
    done = len({row["file_name"] for row in json.loads((tmp_path / "detections.json").read_text())})
    assert sizes == list(range(1, done + 1)) and done == (4 if isinstance(error, FastdetError) else 2)


@pytest.mark.parametrize("outs", [["found"] * 3, ["."] * 3, ["first", "second", "."]])
def test_earlier_drawings_are_not_inputs(cli, run, learnt, tmp_path, outs):
    for record in learnt.records[:2]:
        shutil.copy(record.image, tmp_path)
    for out in outs:
        assert "in 2 images" in cli("detect", run, tmp_path, "--out", tmp_path / out).out


def test_files_that_may_be_pictures_are_read_or_named(cli, run, learnt, tmp_path):
    shutil.copy(learnt.records[0].image, tmp_path)
    for name in ("phone.HEIC", "raw.dng", "labels.txt"):
        (tmp_path / name).write_text("no picture")
    result = cli("detect", run, tmp_path, "--out", tmp_path / "out")
    assert result.code == 1 and "phone.HEIC" in result.err and "raw.dng" in result.err and "labels" not in result.err


def test_large_images_are_held_one_at_a_time():
    def predict(images):
        counts.append(len(images))
        return [{}] * len(images)

    counts, pixel = [], torch.zeros(3, 1, 1, dtype=torch.uint8)
    list(predict_each(predict, [pixel.expand(3, 3000, 4000)] * 2 + [pixel] * 9))
    assert counts == [1, 1, 8, 1]


def test_only_confident_boxes_are_drawn_whatever_their_classes_are_called():
    boxes = torch.tensor([[10.0, 10, 40, 40], [10, 60, 40, 90]])
    found = {"boxes": boxes, "scores": torch.tensor([0.9, 0.2]), "labels": torch.tensor([0, 0])}
    picture = draw_detections(torch.zeros(3, 100, 100, dtype=torch.uint8), found, ["$é猫\n{0}"])
    assert picture[:, 40, 10:41].any(0).all() and not picture[:, 60:].any()


def test_heatmap_writes_a_picture_for_each_layer(cli, run, learnt, tmp_path):
    image = learnt.records[0].image
    assert cli("heatmap", run, image, "--out", tmp_path, "--layer", "stage1", "--layer", "level1").code == 0
    first, second = (read_image(tmp_path / f"{image.stem}-{layer}.jpg") for layer in ("stage1", "level1"))
    assert first.shape == read_image(image).shape and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train yolo --data demo --out OUT", "unknown model 'yolo'"),
        ("train ssd-toy --data MISSING --out OUT", "missing"),
        ("train ssd-toy --data demo --out FILE", "file.txt"),
        ("train ssd-toy --data demo --out RUN", "already holds a run"),
        ("train ssd-toy --data demo --out OUT --split nope", "no split 'nope'"),
        ("train ssd-toy --data demo --out OUT --recipe best", "quick, full or paper"),
        ("train ssd-toy --data demo --out OUT --set lr", "NAME=VALUE"),
        ("train ssd-toy --data demo --out OUT --set lr=1 --lr 2", "twice"),
        ("train ssd-toy --data demo --out OUT --steps 0", "steps must be"),
        ("train ssd-toy --data demo --out OUT --lr nan", "lr must be"),
        ("train ssd-toy --data demo --out OUT --epochs 1e308", "epochs"),
        ("train ssd-toy --data demo --out OUT --precision int8", "one of auto"),
        ("train ssd-toy --data demo --out OUT --batch-size 4 --accumulate 3", "divide evenly"),
        ("train ssd-toy --data demo --out OUT --device cuda:99", "no device"),
        ("train ssd-toy --data demo --out OUT --weights FILE", "file.txt"),
        ("train ssd300 --data demo --out OUT --weights RUN", "weights are those of ssd-toy"),
        ("eval --data demo", "either a checkpoint or --detections"),
        ("eval RUN --data demo --detections FILE", "either a checkpoint or --detections"),
        ("eval --data demo --detections FILE", "file.txt"),
        ("eval --data demo --detections FILE --fog", "give a checkpoint"),
        ("eval RUN --data demo --iou 2", "IoU"),
        ("eval RUN --data demo --dtype int8", "--dtype must be one of float32"),
        ("eval RUN --data demo --format csv", "unknown format"),
        ("eval RUN --data demo --dehaze magic", "no such dehazer"),
        ("eval RUN --data demo --plots FILE", "file.txt"),
        ("detect MISSING demo --out OUT", "short names are"),
        ("detect RUN MISSING --out OUT", "no such image"),
        ("detect RUN demo --out FILE", "needs a folder"),
        ("detect RUN demo --out OUT --device tpu", "not a device"),
        ("heatmap RUN demo --out OUT --layer top", "It has: stage1"),
    ],
)
def test_a_mistake_gets_one_message(cli, run, tmp_path, command, message):
    paths = {"RUN": run, "OUT": tmp_path / "out", "FILE": tmp_path / "file.txt", "MISSING": tmp_path / "missing"}
    paths["FILE"].write_text("text")
    result = cli(*(paths.get(word, word) for word in command.split()))
    assert result.code == 1
    assert result.err.startswith("Error: ") and message in result.err and result.err.count("\n") == 1
    assert not (tmp_path / "out/run.json").exists()
