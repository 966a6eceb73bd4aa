"""Quantization for JAX: exact narrow weights in unmodified models."""

from jaxq import compat, dtypes
from jaxq._calibration.calibrate import calibrate
from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints.calibration_file import load_calibration, save_calibration
from jaxq._checkpoints.load import load
from jaxq._checkpoints.rules_file import load_rules, save_rules
from jaxq._checkpoints.save import save
from jaxq._formats.format import Format
from jaxq._language.decoder import decoder
from jaxq._models.fit import fit
from jaxq._models.plan import plan
from jaxq._models.quantize_cache import quantize_cache
from jaxq._models.quantize_model import quantize_model
from jaxq._models.quantize_tree import fake_quantize_tree, quantize_tree
from jaxq._models.rearrange import rearrange
from jaxq._models.with_qarrays import with_qarrays
from jaxq._numerics.packing import swizzle_scales, unswizzle_scales
from jaxq._ops.matmul import matmul
from jaxq._ops.quantize import dequantize, fake_quantize, quantize
from jaxq._qarray.qarray import QArray
from jaxq._report.build import report
from jaxq._report.compare import compare
from jaxq._report.comparison import Comparison
from jaxq._report.report import Report
from jaxq._runtimes.export_model import export_model
from jaxq._runtimes.exported import ExportedModel
from jaxq._training.recipe import Recipe
from jaxq._training.with_recipe import with_recipe
from jaxq._trees.rules import Rule
from jaxq._tuning.tuning import Tuning, autotune
from jaxq._version import __version__ as __version__

__all__ = [
    "Calibration",
    "Comparison",
    "ExportedModel",
    "Format",
    "QArray",
    "Recipe",
    "Report",
    "Rule",
    "Tuning",
    "autotune",
    "calibrate",
    "compare",
    "compat",
    "decoder",
    "dequantize",
    "dtypes",
    "export_model",
    "fake_quantize",
    "fake_quantize_tree",
    "fit",
    "load",
    "load_calibration",
    "load_rules",
    "matmul",
    "plan",
    "quantize",
    "quantize_cache",
    "quantize_model",
    "quantize_tree",
    "rearrange",
    "report",
    "save",
    "save_calibration",
    "save_rules",
    "swizzle_scales",
    "unswizzle_scales",
    "with_qarrays",
    "with_recipe",
]
