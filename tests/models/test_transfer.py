import pytest
import torch

from fastdet.errors import FastdetError
from tests.models import small


@pytest.fixture(scope="module", params=["ssd300", "cascade-rcnn-r50"])
def model(request):
    torch.manual_seed(1)  # not the tests' own seed, or fresh rows would equal the old ones
    return small.create(request.param, class_names=["person", "car", "bus"])


def changed_keys(old, new):
    weights = new.state_dict()
    return [key for key, value in old.state_dict().items() if not value.equal(weights[key])]


def rows(model, key):
    return model.state_dict()[key].unflatten(0, (-1, 5 + model.config.num_classes))


def test_other_classes_replace_only_class_rows_and_keep_those_of_the_same_name(model):
    new = model.with_options(class_names=["bus", "bicycle"])
    assert new.class_names == ["bus", "bicycle"]
    keys = changed_keys(model, new)
    assert keys and all(key.startswith("head.") and "predictor" in key for key in keys)
    assert all(rows(new, key)[:, :6].equal(rows(model, key)[:, [0, 1, 2, 3, 4, 7]]) for key in keys)


def test_as_many_classes_with_other_names_start_afresh(model):
    new = model.with_options(class_names=["a", "b", "c"])
    key = changed_keys(model, new)[0]
    assert rows(new, key)[:, :4].equal(rows(model, key)[:, :4])
    assert (rows(new, key)[:, 4:] != rows(model, key)[:, 4:]).all()


def test_fitted_priors_and_freezing_keep_every_weight(model):
    fitted = model.fit_priors(torch.tensor([[12.0, 14], [15, 11]]))
    new = model.with_options(frozen_stages=2, **fitted)
    assert changed_keys(model, new) == [] and new.class_names == model.class_names
    assert all(getattr(new.config, option)[0] < 16 for option in fitted)
    assert new.backbone.frozen_stages == 2


def test_options_that_change_other_layers_are_refused():
    with pytest.raises(FastdetError, match="weights do not fit"):
        small.shared("cascade-rcnn-r50").with_options(head_channels=8)
