"""The architectures that can be fine-tuned, and what each one's matrices are called in PyTorch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fed_core.errors import UserError


class Family(NamedTuple):
    """An architecture.

    Attributes:
        lora_layers: KerasHub's names of the layers that LoRA adapts; None for all. Where PEFT has
            a default, it is that.
        block: For text, PyTorch's name of the block with a given number.
        modules: For text, PyTorch's module for each layer of a block, in the order of `_LAYERS`.
        positions: For text, the key in config.json of the most tokens that it takes.
        is_causal: Whether it can predict the next token.
        sturdiness: Scales an adapter's changes. No norm takes them back under fixed BatchNorm
            statistics, and one large step then leaves all pictures with the same features.
    """

    lora_layers: tuple[str, ...] | None
    block: str = ""
    modules: tuple[str, ...] = ()
    positions: str = "max_position_embeddings"
    is_causal: bool = False
    sturdiness: float = 1.0

    @property
    def takes_text(self) -> bool:
        """Whether it takes text, or else pictures."""
        return bool(self.block)

    @property
    def module_of(self) -> dict[str, str]:
        """PyTorch's module, by the name of KerasHub's layer. GPT-2 has one for three layers."""
        return dict(zip(_LAYERS, self.modules))


FEED_FORWARD = ("feedforward_intermediate_dense", "feedforward_output_dense")
_LAYERS = ("query", "key", "value", "attention_output", *FEED_FORWARD)
FAMILIES = {
    "bert": Family(
        ("query", "value"),
        "encoder.layer.{}",
        (
            *("attention.self.query", "attention.self.key", "attention.self.value"),
            *("attention.output.dense", "intermediate.dense", "output.dense"),
        ),
    ),
    "distilbert": Family(
        ("query", "value"),
        "transformer.layer.{}",
        (
            *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
            *("ffn.lin1", "ffn.lin2"),
        ),
    ),
    "gpt2": Family(
        ("query", "key", "value"),
        "h.{}",
        (*["attn.c_attn"] * 3, "attn.c_proj", "mlp.c_fc", "mlp.c_proj"),
        "n_positions",
        is_causal=True,
    ),
    "dinov2": Family(("query", "value")),
    "resnet": Family(None, sturdiness=0.3),
}
# KerasHub's converters assume these, and would load a model with other values as a different one.
_ASSUMED = {
    "hidden_act": ("gelu", "gelu_new"),
    "activation": ("gelu",),
    "activation_function": ("gelu_new",),
    "position_embedding_type": ("absolute",),
    "scale_attn_by_inverse_layer_idx": (False,),
    "is_decoder": (False,),
}


def name_of(config: Mapping[str, Any], model: str) -> str:
    """Returns the key in `FAMILIES` for a config.json of Transformers or timm, or refuses it."""
    named = str(config.get("model_type") or config.get("architecture") or "unknown")
    is_timm_resnet = "model_type" not in config and named.startswith("resnet")
    # With a `registered_name`, KerasHub would import the classes that the file names.
    if not (is_timm_resnet or named in FAMILIES.keys() - {"resnet"}) or "registered_name" in config:
        raise UserError(
            f"--model={model} has the architecture {named!r}. These can be fine-tuned: bert, "
            "distilbert, gpt2, dinov2, and timm's resnet, as in hf://timm/resnet18.a1_in1k."
        )
    for key, values in _ASSUMED.items():
        if config.get(key, values[0]) not in values:
            raise UserError(f"--model={model} has {key}={config[key]!r}, which KerasHub lacks.")
    return "resnet" if is_timm_resnet else named
