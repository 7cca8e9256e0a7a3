"""Figures for papers, from the frame of `load_results`. matplotlib and pandas load when one is drawn."""

from specbench.report.figures.acceptance import plot_acceptance_by_position, plot_accepted_lengths
from specbench.report.figures.audit import plot_audit
from specbench.report.figures.bias import plot_speed_against_bias
from specbench.report.figures.by_task import plot_by_task
from specbench.report.figures.canvas import save_figure
from specbench.report.figures.gallery import figures_for
from specbench.report.figures.heat_map import plot_heat_map
from specbench.report.figures.sweeps import plot_by_batch_size, plot_by_draft_len

__all__ = [
    "figures_for",
    "plot_acceptance_by_position",
    "plot_accepted_lengths",
    "plot_audit",
    "plot_by_batch_size",
    "plot_by_draft_len",
    "plot_by_task",
    "plot_heat_map",
    "plot_speed_against_bias",
    "save_figure",
]
