"""The detectors by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdet.errors import FastdetError
from fastdet.models.config import DetectorConfig
from fastdet.models.detector import Detector
from fastdet.models.recipes import Recipes


class Entry(NamedTuple):
    network: type[Detector]
    config: DetectorConfig
    recipes: Recipes


MODELS: dict[str, Entry] = {}


def register(name: str, network: type[Detector], config: DetectorConfig, recipes: Recipes | None = None) -> None:
    """Makes a model known to `create`, to checkpoints and to the trainer.

    Args:
        name: The model's name, for `create` and in checkpoints. It can be registered again only by a class with the
            same name and module.
        network: A subclass of `Detector`, which is built as `network(name, config, pretrained_backbone)`.
        config: Its options, with their defaults.
        recipes: Its training recipes. By default `Recipes()`.
    """
    if not (isinstance(name, str) and isinstance(network, type) and issubclass(network, Detector)):
        raise FastdetError(f"register takes a name and a subclass of Detector, got {name!r} and {network!r}")
    if not isinstance(config, DetectorConfig):
        raise FastdetError(f"config must be an instance of a DetectorConfig, got {config!r}")
    if name in MODELS and repr(MODELS[name].network) != repr(network):
        raise FastdetError(f"the name {name!r} is taken by {MODELS[name].network}")
    MODELS[name] = Entry(network, config, recipes or Recipes())


def entry_of(name: str) -> Entry:
    if not isinstance(name, str) or name not in MODELS:
        raise FastdetError(f"unknown model {name!r}. The models are: {', '.join(MODELS)}")
    return MODELS[name]


def configure(name: str, **options: Any) -> DetectorConfig:
    """The validated configuration that `create` would use for `name` and `options`. No model is built."""
    return entry_of(name).config.updated(options)


def create(
    name: str,
    num_classes: int | None = None,
    pretrained_backbone: bool = False,
    *,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> Detector:
    """A new detector, in training mode.

    Args:
        name: One of `NAMES`.
        num_classes: The number of classes, not counting the background.
        pretrained_backbone: Downloads ImageNet weights.
        class_names: The name of each class, in label order from 0. They imply `num_classes`.
        **options: The other fields of its configuration.
    """
    if num_classes is not None:
        options["num_classes"] = num_classes
    elif class_names is not None:
        options["num_classes"] = len(class_names)
    model = entry_of(name).network(name, configure(name, **options), pretrained_backbone)
    if class_names is not None:
        model.class_names = class_names
    return model
