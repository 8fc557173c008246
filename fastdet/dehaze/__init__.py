"""Removing fog from images: the dark channel prior and AOD-Net."""

from fastdet.dehaze.aod_net import AODNet
from fastdet.dehaze.dark_channel import DarkChannelPrior
from fastdet.dehaze.dehazer import Dehazer, load_dehazer
from fastdet.dehaze.training import train_aod_net

__all__ = ["AODNet", "DarkChannelPrior", "Dehazer", "load_dehazer", "train_aod_net"]
