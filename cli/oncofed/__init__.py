"""The oncofed command, its Python API, and what needs both the sites and the server."""

from oncofed.api import Model, Run, load_model, predict, simulate
from oncofed_common.errors import InputError, StudyError

__all__ = ["InputError", "Model", "Run", "StudyError", "load_model", "predict", "simulate"]
