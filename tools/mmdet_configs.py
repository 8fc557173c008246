"""Counts the configs of MMDetection that `fastdet.patch()` covers without compiled mmcv, and runs one of each family.

    python tools/mmdet_configs.py results.json [FAMILY ...]

A family's config is built with random weights and runs a loss, its backward pass and a prediction on small images.
Nothing is downloaded. Results are saved as they come, so a second run goes on where the first stopped. Families that
are named run again. A few need other packages: lap, mmpretrain, motmetrics, scikit-image and scikit-learn.
"""

import argparse
import importlib
import json
import logging
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import fastdet

# Parts of a config that call an op which only compiled mmcv has.
UNCOVERED = {
    "RoIPool": "roi_pool",
    "DeformRoIPoolPack": "deform_roi_pool",
    "ModulatedDeformRoIPoolPack": "deform_roi_pool",
    "carafe": "carafe",
    "FPN_CARAFE": "carafe",
    "ScoreHLRSampler": "nms_match",
    "MMSyncBN": "sync_bn",
}
BROKEN = {"configs/cascade_rpn/cascade-rpn_r50-caffe_fpn_1x_coco.py"}  # its head lacks an argument, on any mmcv
SMALL = re.compile("r18|r50|tiny|w18|swin-t|pvt-t|400MF|s50|mobilenet|ssd300|_s_")


def nodes(value: Any) -> Iterator[dict]:
    """Every dict in a config, outermost first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nodes(item)


def read_model(path: str) -> Any:
    from mmengine import Config

    return Config.fromfile(path, import_custom_modules=False).get("model")


def survey() -> dict[str, list[str]]:
    """For each config that holds a model, the ops that it lacks."""
    configs = {}
    for path in sorted(
        str(path) for path in Path("configs").rglob("*.py") if path.parts[1] not in ("_base_", "common")
    ):
        try:
            model = read_model(path)
        except Exception as error:
            print(f"MMEngine cannot read {path}: {describe(error)}")
            continue
        if model:
            configs[path] = sorted({UNCOVERED[node["type"]] for node in nodes(model) if node.get("type") in UNCOVERED})
    return configs


def representatives(configs: dict[str, list[str]]) -> dict[str, str]:
    """For each family a covered config if there is one, and of those one with a small backbone."""
    families = defaultdict(list)
    for path in configs.keys() - BROKEN:
        families[Path(path).parts[1]].append(path)
    return {
        family: min(paths, key=lambda path: (bool(configs[path]), not SMALL.search(Path(path).name), len(path), path))
        for family, paths in sorted(families.items())
    }


def build(config: Any) -> Any:
    from mmdet.registry import MODELS
    from mmengine import MessageHub
    from mmengine.model import revert_sync_batchnorm

    if isinstance(config.get("teacher_config"), str):
        config.teacher_config = {"model": read_model(config.teacher_config)}
    for node in nodes(config):
        if str(node.get("type")).startswith("mmpretrain."):
            importlib.import_module("mmpretrain.models")
        for key in node.keys() & {"pretrained", "teacher_ckpt", "batch_augments"}:  # the last enlarges the images
            node[key] = False if isinstance(node[key], bool) else None
        if any("checkpoint" in each for each in nodes(node.get("init_cfg"))):
            node["init_cfg"] = None
        if "score_thr" in node:
            node["score_thr"] = 0.0  # or an untrained model gives suppression nothing to do
    MessageHub.get_current_instance().update_info_dict({"iter": 0, "epoch": 0})  # as the runner would
    torch.manual_seed(0)
    model = MODELS.build(config)
    model.init_weights()
    return revert_sync_batchnorm(model)


def batch_for(config: Any, size: int, training: bool) -> dict[str, Any]:
    """What the config's data loader would give."""
    from mmdet.structures import ReIDDataSample
    from mmdet.testing import demo_mm_inputs, demo_mm_proposals, demo_track_inputs

    side = 256 if config.get("num_queries", 0) > 300 else 128  # a pixel for each query
    shape = (3, 300, 300) if config.get("backbone", {}).get("type") == "SSDVGG" else (3, side, side)
    preprocessor = config.get("data_preprocessor") or {}
    if config.type == "BaseReID":
        people = [ReIDDataSample().set_gt_label(index // 2) for index in range(4)]
        return {"inputs": torch.rand(4, 3, 256, 128) * 255, "data_samples": people}
    if preprocessor.get("type") == "TrackDataPreprocessor" and not (training and preprocessor.get("use_det_processor")):
        return demo_track_inputs(1, 2, [0] if training else None, shape, with_mask=True)
    masks = config.type != "RTMDet"  # whose assigner would use them
    batch = demo_mm_inputs(size, shape, [3] * size, num_classes=2, with_mask=masks, with_semantic=True)
    for sample in batch["data_samples"]:
        sample.gt_instances.labels.zero_()  # some models have one class
        sample.set_metainfo({"homography_matrix": torch.eye(3).numpy(), "scale_factor": (1.0, 1.0)})
        if config.type == "FastRCNN":
            (sample.proposals,) = demo_mm_proposals([shape], 100)
    if preprocessor.get("type") == "MultiBranchDataPreprocessor" and training:
        return {key: dict.fromkeys(("sup", "unsup_teacher", "unsup_student"), value) for key, value in batch.items()}
    return batch


def run_loss(model: Any, config: Any) -> None:
    model.train()
    batch = model.data_preprocessor(batch_for(config, 2, training=True), True)
    loss, _ = model.parse_losses(model(**batch, mode="loss"))
    if not loss.isfinite():
        raise ArithmeticError(f"the loss is {loss}")
    loss.backward()


@torch.no_grad()
def run_prediction(model: Any, config: Any) -> None:
    model.eval()
    model.test_step(batch_for(config, 1, training=False))


def run_family(path: str) -> dict[str, str]:
    """For the loss and for the prediction, "ran" or why not."""
    config, steps = read_model(path), {"loss": run_loss, "prediction": run_prediction}
    if "language_model" in config:
        return dict.fromkeys(steps, "needs a download: its language model")
    try:
        model = build(config)
    except Exception as error:
        return dict.fromkeys(steps, describe(error))
    outcomes = dict.fromkeys(steps, "ran")
    for name, step in steps.items():
        try:
            step(model, config)
        except Exception as error:
            outcomes[name] = describe(error)
    return outcomes


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def refuse_to_load(filename: str, *args: object, **kwargs: object) -> None:
    raise FileNotFoundError(f"needs a download: {filename}")


def report(configs: dict[str, list[str]], families: dict[str, dict[str, str]]) -> None:
    print(f"{sum(not ops for ops in configs.values())} of {len(configs)} configs are covered. The others need:")
    for ops, count in Counter(", ".join(ops) for ops in configs.values() if ops).most_common():
        print(f"  {ops}: {count}")
    failed = {name: steps for name, steps in families.items() if set(steps.values()) != {"ran"}}
    print(f"{len(families) - len(failed)} of {len(families)} families ran a loss and a prediction. The others:")
    for name, steps in failed.items():
        print(f"  {name}", *(f"{step}: {outcome}" for step, outcome in steps.items()), sep="\n    ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON file, which is made or continued")
    parser.add_argument("families", nargs="*", help="run only these, even if they have run")
    args = parser.parse_args()
    file = args.results.resolve()

    fastdet.patch("mmdet")
    import mmdet.utils
    from mmengine.runner import CheckpointLoader

    CheckpointLoader.load_checkpoint = refuse_to_load
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    mmdet.utils.register_all_modules()
    os.chdir(Path(mmdet.__path__[0], ".mim"))  # configs name each other from here

    results: Any = json.loads(file.read_text()) if file.exists() else {"configs": survey(), "families": {}}
    file.write_text(json.dumps(results, indent=1))
    chosen = representatives(results["configs"])
    if unknown := set(args.families) - chosen.keys():
        parser.error(f"MMDetection has no family {', '.join(sorted(unknown))}")
    for family in args.families or [name for name in chosen if name not in results["families"]]:
        print(chosen[family], flush=True)
        results["families"][family] = run_family(chosen[family])
        file.write_text(json.dumps(results, indent=1))
    report(results["configs"], results["families"])


if __name__ == "__main__":
    main()
