"""Answers two questions about an installation: what will run, and whether it is right."""

from fastdet.diagnostics.checks import Outcome, check_ops
from fastdet.diagnostics.installation import describe_installation

__all__ = ["Outcome", "check_ops", "describe_installation"]
