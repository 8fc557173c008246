import pytest
import torch
from torch.testing import assert_close

from fastdet.errors import FastdetError
from fastdet.models import Frozen, Targets
from tests.models import small

CASCADE = "hr-cascade-rcnn-w18"
SSD_SIZES = (30, 60, 111, 162, 213, 264, 315)
BARE_RMFE = {"efb": False, "cfb": "none", "attention": "none"}


def vgg_maps(images=1):
    """Stands for a wholly frozen VGG16, which is most of an SSD's work and which no ablation changes."""
    shapes = [(512, 38, 38), (512, 19, 19), (1024, 19, 19)]
    return Frozen([torch.rand(images, *s).contiguous(memory_format=torch.channels_last) for s in shapes], (300, 300))


def assert_trains(model, losses):
    assert all(loss.ndim == 0 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    for key, parameter in model.named_parameters():
        assert (parameter.grad is not None) == parameter.requires_grad, key
        assert parameter.grad is None or parameter.grad.sum().isfinite(), key


def layer_kinds(model):
    return {type(layer).__name__ for layer in model.modules()}


@pytest.mark.parametrize(
    ("name", "options", "present", "absent"),
    [
        ("afe-ssd300", {}, {"AdjacentFusion", "DilatedConvChain"}, {"L2Norm"}),
        ("afe-ssd300", {"mfem": "none", "prior_sizes": SSD_SIZES}, {"AdjacentFusion"}, {"DilatedConvChain"}),
        ("afe-ssd300", {"fusion": False}, {"L2Norm", "DilatedConvChain"}, {"AdjacentFusion"}),
        ("afe-ssd300", {"mfem": "parallel"}, {"ParallelDilatedConvs"}, {"DilatedConvChain"}),
        ("rmfe-ssd300", {}, {"EnhancedFeatureBlock", "ContextBlock", "DeconvFusion", "DoubleAttention"}, {"L2Norm"}),
        ("rmfe-ssd300", {"fusion": "none", "efb_split": 0.25, "attention": "se"}, {"SEModule"}, {"ContextBlock"}),
        ("rmfe-ssd300", {"fusion": "none", "efb_split": 0.5, "attention": "eca"}, {"EcaModule"}, {"DoubleAttention"}),
        ("rmfe-ssd300", {"fusion": "none", "efb_split": 1, "attention": "cbam"}, {"CbamModule"}, {"DeconvFusion"}),
        ("rmfe-ssd300", {**BARE_RMFE, "fusion": "concat", "attention": "coordinate"}, {"CoordAttn"}, {"ContextBlock"}),
        (
            "rmfe-ssd300",
            {**BARE_RMFE, "cfb": "5x5", "priors_per_cell": (4, 6, 6, 6, 4, 4)},
            {"ContextBlock"},
            {"EnhancedFeatureBlock", "EcaModule"},
        ),
    ],
)
def test_every_ssd_ablation_trains(name, options, present, absent):
    model = small.create(name, frozen_stages=6, **options)
    assert present <= layer_kinds(model) and not absent & layer_kinds(model)
    assert_trains(model, model.loss(vgg_maps(), small.targets_for([2])))
    first_level = [p for key, p in model.named_parameters() if "s.0." in key and p.ndim > 1 and p.requires_grad]
    assert sum(bool(p.grad.any()) for p in first_level) > 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"box_loss": "smooth_l1", "frozen_bn": False, "border_anchors": False},
        {"backbone": "resnet50", "frozen_stages": 1},
        pytest.param({"backbone": "hrnet_w32"}, marks=pytest.mark.slow),
        {"backbone": "hrnet_w40", "frozen_stages": 3},
    ],
    ids=str,
)
def test_every_cascade_ablation_trains(options):
    model = small.create(CASCADE, **options)
    losses = model.loss(small.batch_for(model, 2), small.targets_for([2, 0]))
    assert len(losses) == 8 and all(loss > 0 for loss in losses.values())
    assert_trains(model, losses)


@pytest.mark.parametrize("name", ["ssd300", CASCADE])
def test_a_batch_with_no_objects_still_teaches_background(name):
    model = small.create(name, frozen_stages=6 if name == "ssd300" else 1)
    losses = model.loss(vgg_maps() if name == "ssd300" else small.batch_for(model), small.targets_for([0]))
    assert all(loss > 0 if key.endswith("class") else loss == 0 for key, loss in losses.items())
    assert_trains(model, losses)


def seeded_loss(model, *args, **kwargs):
    torch.manual_seed(5)
    return model.loss(*args, **kwargs)


@pytest.mark.parametrize("box_loss", ["ciou", "smooth_l1"])
def test_padding_rows_change_nothing_whatever_they_hold(box_loss):
    model = small.create(CASCADE, box_loss=box_loss)
    batch, targets = small.batch_for(model), small.targets_for([2])
    junk = Targets(
        torch.cat([targets.boxes, torch.tensor([[[torch.nan] * 4, [0, 0, 60, 60]]])], 1),
        torch.cat([targets.labels, torch.tensor([[99, -7]])], 1),
        targets.counts,
    )
    losses = seeded_loss(model, batch, junk)
    assert_close(losses, seeded_loss(model, batch, targets))
    assert_trains(model, losses)


def test_parts_of_a_batch_add_up_to_its_loss_under_a_shared_normalizer():
    model = small.create(CASCADE)
    batch, counts = small.batch_for(model, 2), []
    whole = seeded_loss(model, batch, small.targets_for([2, 1]), normalizer=lambda n: counts.append(n) or n)
    parts = []
    for index, count in enumerate([2, 1]):
        totals = iter(counts)
        targets = small.targets_for([count])
        parts.append(seeded_loss(model, batch[index, None], targets, normalizer=lambda _, t=totals: next(t)))
    assert_close({key: parts[0][key] + parts[1][key] for key in whole}, whole, atol=1e-4, rtol=1e-3)


def test_frozen_stages_record_no_graph_keep_their_statistics_and_can_be_cached():
    model = small.create(CASCADE, frozen_stages=2, frozen_bn=False).train()
    before = {key: value.clone() for key, value in model.backbone.state_dict().items()}
    batch, targets = small.batch_for(model, 2), small.targets_for([2, 1])
    frozen = model.run_frozen(batch)
    assert not any(x.requires_grad for x in frozen.maps)
    assert_close(seeded_loss(model, frozen, targets), seeded_loss(model, batch, targets), atol=0, rtol=0)
    changed = {key.split(".")[0] for key, x in model.backbone.state_dict().items() if not x.equal(before[key])}
    assert changed == {"transition2", "stage3", "transition3", "stage4"}


def test_an_ssd_stretches_the_targets_with_a_batch_of_another_size():
    model = small.create("ssd300", frozen_stages=6)
    maps, targets = vgg_maps().maps, small.targets_for([2])
    stretched = targets._replace(boxes=targets.boxes * torch.tensor([2, 0.5, 2, 0.5]))
    assert_close(model.loss(Frozen(maps, (150, 600)), stretched), model.loss(Frozen(maps, (300, 300)), targets))


def test_the_cascade_trains_under_autocast():
    model = small.create(CASCADE, frozen_stages=3)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model.loss(small.batch_for(model), small.targets_for([2]))
    assert all(loss.dtype == torch.float32 for loss in losses.values())
    assert_trains(model, losses)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: [t._asdict()], FastdetError, "Targets.pad"),
        (lambda t: t._replace(boxes=t.boxes[0]), FastdetError, "targets.boxes"),
        (lambda t: t._replace(labels=t.labels[:, :1]), FastdetError, r"targets.labels must be a tensor \[1, 2\]"),
        (lambda t: t._replace(labels=t.labels + 0.5), FastdetError, "targets.labels must hold integers"),
        (lambda t: t._replace(labels=t.labels + 1), RuntimeError, "from 0 to 2"),
        (lambda t: t._replace(labels=t.labels - 1), RuntimeError, "from 0 to 2"),
        (lambda t: t._replace(counts=t.counts + 1), RuntimeError, "targets.counts"),
    ],
)
def test_bad_targets_are_named(change, error, message):
    model = small.shared(CASCADE)
    with pytest.raises(error, match=message):
        model.loss(small.batch_for(model), change(small.targets_for([2])))
