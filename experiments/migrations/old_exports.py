"""Recovers the preprocessing of a model that release 0.1.0 or 0.2.0 exported.

Its graph has TensorFlow ops on strings, which Keras 3 cannot save. So the graph is not converted:
the encoder is read from its constants, and the model is exported again.
"""

import json
from typing import Any, NamedTuple

import numpy as np

from experiments.migrations.keras2_models import Config, references
from experiments.migrations.keras2_weights import LAYERS
from fed_data.encoders import Encoder, Limits, Reading, Scaler, TableEncoder, Tokenizer
from fed_data.tables.new_rows import categories_by_column
from fed_data.windows import Window
from fed_data.words import WordTokenizer

WEIGHTS = f"{LAYERS}/sequential"  # The trained part's group; it is the only Sequential there.
_TRAINED = "fedlean_trained"
_MEANING = "meaning_v1_"  # Starts the name of that part's last layer. The rest is JSON, in hex.


class OldExport(NamedTuple):
    """What an export needs to know of the data. The fields are those of `FederatedData`."""

    encoder: Encoder
    window: Window | None
    task: str
    class_names: tuple[str, ...]
    target_mean: Any
    target_scale: Any
    is_multilabel: bool
    reconstructs: bool
    from_pictures: bool
    has_standardized_targets: bool = False
    picture_levels: str = "legacy"


class _Graph:
    """The layers and ops around the trained part."""

    def __init__(self, saved: Config) -> None:
        outer = [each for each in saved["config"]["layers"] if each["name"] != _TRAINED]
        # A model of windows encodes each row in a model of its own.
        of_row = next((each for each in outer if each["class_name"] == "Functional"), None)
        self._layers = {e["name"]: e for e in (*outer, *(of_row or saved)["config"]["layers"])}
        self.inputs = (of_row or saved)["config"]["input_layers"]

    def all(self, kind: str) -> list[Config]:
        """Returns the layers of a class, or the ops of a function."""
        layers = self._layers.values()
        return [e for e in layers if kind in (e["class_name"], e["config"].get("function"))]

    def config(self, reference: list) -> Config:
        """Returns the config of the layer that gives this tensor."""
        return self._layers[reference[0]]["config"]

    def operands(self, layer: Config) -> list[Config]:
        """Returns the layers whose outputs this one takes."""
        return [self._layers[name] for name, _, _ in references(layer["inbound_nodes"])]

    def source(self, layer: Config, kind: str) -> Config:
        """Follows first operands back to a layer of this class."""
        while layer["class_name"] != kind:
            layer = self.operands(layer)[0]
        return layer


def trained_part(saved: Config) -> Config | None:
    """Returns the config of the Sequential that has the trained model, if fedlean exported this."""
    layers = saved["config"].get("layers", ())
    return next((each for each in layers if each["config"]["name"] == _TRAINED), None)


def described(saved: Config) -> OldExport:
    """Returns what an exported model's config says of its data."""
    first, *_, last = (each["config"] for each in (trained_part(saved) or {})["config"]["layers"])
    meaning = json.loads(bytes.fromhex(last["name"].removeprefix(_MEANING)))
    graph, form = _Graph(saved), meaning.get("form", {})
    encoder: Encoder
    if isinstance(graph.inputs, dict):
        encoder = _table_encoder(graph, meaning)
    elif tokenizers := graph.all("TextVectorization"):
        known, length = tuple(meaning["input"]), tokenizers[0]["config"]["output_sequence_length"]
        encoder = WordTokenizer(known, length) if length else Tokenizer(known)
    else:
        shapes = (each["batch_input_shape"][1:] for each in (graph.config(graph.inputs[0]), first))
        encoder = _scaler(graph, *map(tuple, shapes))
    mean, scale = 0.0, 1.0
    for layer in graph.all("Normalization"):
        if layer["config"]["invert"]:
            mean = layer["config"]["mean"]
            scale = graph.source(layer, "Rescaling")["config"]["scale"]
    return OldExport(
        encoder,
        Window(*form["window"]) if form.get("window") else None,
        "classification" if meaning["class"] else "regression",
        tuple(meaning["class"]),
        mean,
        scale,
        *(form.get(name, False) for name in ("multilabel", "reconstructs", "from_pictures")),
    )


def _scaler(graph: _Graph, raw_shape: tuple[int, ...], shape: tuple[int, ...]) -> Scaler:
    """A Normalization and a Rescaling standardize. Each `where` then replaces some values."""
    limits = {}
    for where in graph.all("where"):
        condition, replacement, _ = graph.operands(where)
        function, values = condition["config"]["function"], replacement["config"]["offset"]
        if function == "math.is_nan":
            fill, rescaling = tuple(values), graph.source(condition, "Rescaling")
        else:
            limits[function] = graph.operands(condition)[1]["config"]["offset"], values
    mean = graph.source(rescaling, "Normalization")["config"]["mean"]
    scale = (1 / np.array(rescaling["config"]["scale"])).tolist()
    bounds = []
    if limits:
        standardized = np.array([*limits["math.less"], *limits["math.greater"][::-1]])
        bounds = (standardized * scale + mean).T.tolist()
    columns = tuple((column, Limits(*own)) for column, own in enumerate(bounds))
    return Scaler(raw_shape, shape, tuple(mean), tuple(scale), fill, columns)


def _table_encoder(graph: _Graph, meaning: Config) -> TableEncoder:
    reading = Reading(**meaning.get("reading", {}))
    strings = {name for name, at in graph.inputs.items() if graph.config(at)["dtype"] == "string"}
    whole = [name for name in meaning["input"] if name in graph.inputs]
    numeric = tuple(name for name in whole if name not in strings)
    categories: dict[str, tuple] = {
        name: tuple(values if name in strings else map(float, values))
        for name, values in categories_by_column(meaning["input"], graph.inputs).items()
    }
    embedded = {name: categories.pop(name) for name in [*categories] if name in reading.embedded}
    columns = {reference[0]: name for name, reference in graph.inputs.items()}
    sentinels = {
        columns[graph.source(marked, "InputLayer")["name"]]: tuple(
            graph.source(marked, "Normalization")["config"]["mean"]
        )
        for marked in graph.all("math.reduce_any")
    }
    shape = (len(numeric),)
    scaler = _scaler(graph, shape, shape) if numeric else Scaler(shape, shape)
    texts = tuple(name for name in whole if name in strings)
    return TableEncoder(numeric, scaler, categories, sentinels, texts, embedded, reading, 512)
