"""Recipes, the training loop and checkpoints."""

from fastdet.training.checkpoint import save_model
from fastdet.training.reporter import Reporter
from fastdet.training.run import train
from fastdet.training.settings import Settings

__all__ = ["Reporter", "Settings", "save_model", "train"]
