"""Finds the files that annotations name. The formats' readers only parse, and leave all searching to this package.

1. A path is first read as its format defines it. If that file exists, nothing else is tried.
2. Otherwise the path is repaired, but only if exactly one folder inside the data set fits. A note reports the repair.
3. A repair replaces the leading folders that all of a split's paths share, and never those of a single image. It never
   gives a split the images that another split names differently.
4. If no repair works, the files count as missing, and a note lists the folders that were tried.
"""

from fastdet.data.finding.claims import Claim
from fastdet.data.finding.finder import NOT_FOUND, Finder
from fastdet.data.finding.steps import listed_id

__all__ = ["NOT_FOUND", "Claim", "Finder", "listed_id"]
