"""The training loop, its settings, and what a loop of your own needs."""

from fastdet.models.checkpoint import save_model
from fastdet.training.collate import Collate
from fastdet.training.own_loop import TrainingStep
from fastdet.training.reporter import Reporter
from fastdet.training.run import train
from fastdet.training.settings import Settings

__all__ = ["Collate", "Reporter", "Settings", "TrainingStep", "save_model", "train"]
