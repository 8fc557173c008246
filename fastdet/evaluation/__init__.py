"""Average precision by COCO's and the VOC devkit's rules, results files, and plots."""

from fastdet.evaluation.metrics import ClassScores, Evaluation, evaluate
from fastdet.evaluation.plots import save_plots
from fastdet.evaluation.results import coco_results, read_results
from fastdet.evaluation.table import evaluation_table

__all__ = ["ClassScores", "Evaluation", "coco_results", "evaluate", "evaluation_table", "read_results", "save_plots"]
