"""Reads the models that Keras 2 saved, as releases 0.1.0 and 0.2.0 did, into Keras 3."""

from experiments.migrations.keras2_files import compile_config, is_keras2, load
from experiments.migrations.old_exports import OldExport

__all__ = ["OldExport", "compile_config", "is_keras2", "load"]
