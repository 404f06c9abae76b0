"""Saves a text model's adapter as PEFT does, so that PyTorch can use it."""

import json
from pathlib import Path

import numpy as np

from experiments.config.training_options import HUB
from experiments.pretrained import tuning as tunings
from fed_core import files
from fed_core.imports import keras, tf


def write(
    folder: Path, tuning: tunings.Tuning, trained: keras.Model, about: dict[str, str]
) -> None:
    """Writes LoRA's factors, or a core as such factors, and any head. Other models get nothing.

    `about` goes into the files' metadata.
    """
    import safetensors.numpy

    source, own = tuning.source, trained.get_layer(tunings.ADAPTER).get_weights()
    factors = tuning.adapter.factors(list(map(tf.constant, own)))
    if not (factors and source.family.takes_text):
        return
    prefix = "base_model.model." + ("" if tuning.outputs else "transformer.")
    rank, tensors = max(each.left.shape[1] for each in factors), {}
    for module, left, right in factors:
        missing = rank - left.shape[1]  # A matrix may be narrower than the rank.
        tensors[f"{prefix}{module.name}.lora_A.weight"] = np.pad(left, [(0, 0), (0, missing)]).T
        tensors[f"{prefix}{module.name}.lora_B.weight"] = np.pad(right, [(0, missing), (0, 0)]).T
    saved = {"adapter_model": tensors}
    if tuning.outputs:
        kernel, bias = trained.get_layer(tunings.HEAD).get_weights()
        saved["head"] = {"weight": tuning.feature_norm * kernel.T, "bias": bias}
    config = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION" if tuning.outputs else "CAUSAL_LM",
        "base_model_name_or_path": source.name.removeprefix(HUB).partition("@")[0],
        "revision": source.revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [each.module.name for each in factors],
        "fan_in_fan_out": source.family_name == "gpt2",
    }
    folder.mkdir(exist_ok=True)
    files.write_text(folder / "adapter_config.json", json.dumps(config, indent=2) + "\n")
    for name, arrays in saved.items():
        arrays = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        with files.replacing(folder / f"{name}.safetensors") as partial:
            partial.write_bytes(safetensors.numpy.save(arrays, {"format": "pt", **about}))
