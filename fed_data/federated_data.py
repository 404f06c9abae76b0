"""Federated data, ready for a model."""

import dataclasses
import functools
import zlib
from typing import Any, Literal, NamedTuple

import numpy as np

from fed_core.imports import tf
from fed_data import lazy_images
from fed_data.encoders import Encoder
from fed_data.windows import Window

Task = Literal["classification", "regression"]
Kind = Literal["images", "table", "text"]
Rows = tuple[np.ndarray, np.ndarray]  # Features and labels, with a row for each example.
TEST_CLIENT_PREFIX = "test/"  # Marks a test client that only shares its id with one that trains.


class Block(NamedTuple):
    """The rows that are available during one phase of a cycle, such as day or night."""

    name: str
    clients: dict[str, Rows]  # Only the clients that have training rows in the block.
    size: int  # The number of those rows.
    test: Rows  # May have no rows.
    validation: Rows | None
    sample_weights: dict[str, np.ndarray] | None = None

    @property
    def training_clients(self) -> dict[str, Any]:
        """`clients`; where rows have weights, as `(features, labels, weights)`."""
        return _weighted(self.clients, self.sample_weights)


class TrainedRows(NamedTuple):
    """A record of which rows of a source were trained on. It holds none of their values.

    A source is recognized by the checksum of its labels, so its file may move, or gain columns or
    rows.
    """

    rows: int  # In the source, without a test set of its own.
    labels: str  # Their checksum.
    marks: str  # A bit for each row, in Base64.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FederatedData:
    """Clients' training rows and the held-out rows, as NumPy arrays.

    Features are float32 `[n, height, width, channels]` for images, float32 `[n, features]` for
    tables and int32 tokens `[n, length]` for text. Labels are int32 `[n]` classes, int32
    `[n, length]` where each position of a text predicts the next, or standardized float32
    `[n, targets]` for regression. Several labels are int32 `[n, labels]` of the classes 0 and 1.
    Windows are float32 `[n, length, features]`. Where `is_lazy`, images are `LazyImages`.

    Attributes:
        clients: Each client's training rows, by id. None is empty.
        test: All the test rows. There is at least one.
        validation: All the validation rows, if any were asked for.
        client_test: The test rows of the clients that have some. With `split="clients"` these
            are not the clients that train.
        client_validation: The validation rows of the clients that have some, likewise.
        task: Classification or regression.
        kind: Images, table or text.
        class_names: The label that each class had in the source; empty for regression.
        target_mean: A raw regression target is `label * target_scale + target_mean`.
        target_scale: So an error in raw units is the error in labels times this. For several
            targets, both may be tuples with a value for each.
        blocks: Empty unless blocks were asked for.
        encoder: Turns raw features into the model's.
        description: A paragraph on what was read, imputed and left out.
        trained: Which rows train, for `load(trained=...)` when a model goes on training.
        held_out: A checksum of the test and validation rows. Scores compare where it is equal.
        partition: How the rows came to their clients: natural, iid, dirichlet or labels.
        trained_before: Whether `load(trained=...)` recognized any of the rows as trained on.
        sample_weights: Those of each client's training rows, if any were given. Their mean is 1.
        window: How windows were cut, if they were. `encoder` is then for one row of a window.
        reconstructs: Whether the targets are the features themselves, flattened.
        has_domains: Whether `domains` gave the encoding, so that nothing was fitted to the rows.
        picture_levels: What files of pictures were decoded to, such as "16-bit"; else None.
        image_digest: If not empty, `digest` uses it and does not read the images.
        setup_bytes: What a client must be sent once to encode its rows: the statistics,
            vocabularies and classes that were fitted to all clients' rows.
    """

    clients: dict[str, Rows]
    test: Rows
    validation: Rows | None
    client_test: dict[str, Rows]
    client_validation: dict[str, Rows]
    task: Task
    kind: Kind
    class_names: tuple[str, ...]
    target_mean: Any
    target_scale: Any
    blocks: tuple[Block, ...]
    encoder: Encoder
    description: str
    trained: TrainedRows
    held_out: str
    partition: str = "natural"
    trained_before: bool = False
    sample_weights: dict[str, np.ndarray] | None = None
    window: Window | None = None
    reconstructs: bool = False
    has_domains: bool = False
    picture_levels: str | None = None
    image_digest: str = ""
    setup_bytes: int = 0

    @property
    def from_pictures(self) -> bool:
        """Whether the images were decoded from files."""
        return self.picture_levels is not None

    @property
    def is_lazy(self) -> bool:
        """Whether the images are read as they are used."""
        return isinstance(self.test[0], lazy_images.LazyImages)

    @property
    def is_multilabel(self) -> bool:
        """Whether a row has several labels, each 0 or 1."""
        return self.class_names == ("0", "1") and self.test[1].ndim > 1

    @property
    def continues_text(self) -> bool:
        """Whether each position of a text has the next token as its label."""
        is_by_position = self.test[1].ndim > 1 and not self.is_multilabel
        return self.kind == "text" and self.task == "classification" and is_by_position

    @property
    def has_several_outputs(self) -> bool:
        """Whether a row has several labels, or several targets."""
        return self.is_multilabel or (self.task == "regression" and self.num_outputs > 1)

    @property
    def num_outputs(self) -> int:
        """The width of a model's last layer: one for each class, label or target."""
        has_own = self.is_multilabel or self.task == "regression"
        return self.test[1].shape[1] if has_own else self.num_classes

    @property
    def has_standardized_targets(self) -> bool:
        """Whether targets were shifted or scaled, other than as pixels are."""
        is_pixels = self.reconstructs and self.kind == "images"
        return not is_pixels and (self.target_mean, self.target_scale) != (0, 1)

    @property
    def training_clients(self) -> dict[str, Any]:
        """Each client's `(features, labels)` by id, with the rows' weights third if given."""
        return _weighted(self.clients, self.sample_weights)

    @property
    def training_spec(self) -> tuple[tf.TensorSpec, ...]:
        """The specs of one batch of `training_clients`."""
        weights = [tf.TensorSpec([None], tf.float32)] if self.sample_weights else []
        return (*self.input_spec, *weights)

    @property
    def num_classes(self) -> int:
        """The number of classes; 0 for regression."""
        return len(self.class_names)

    @property
    def input_spec(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        """The specs of one batch, as `build_fed_avg` takes them."""
        x, y = (tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in self.test)
        return x, y

    @functools.cached_property
    def digest(self) -> str:
        """A checksum of the rows, their clients and their encoding, to detect changed data."""
        groups = [self.clients, self.client_test, *(block.clients for block in self.blocks)]
        # The ids count as the source has them, which is what stored run folders recorded.
        sizes = [
            [(name.removeprefix(TEST_CLIENT_PREFIX), len(y)) for name, (_, y) in group.items()]
            for group in groups
        ]
        meaning = (sizes, self.class_names, self.target_mean, self.target_scale, self.encoder)
        checksum = zlib.crc32((repr(meaning) + self.image_digest).encode())
        images = bool(self.image_digest) * (1 + self.reconstructs)
        for rows in (*self.training_clients.values(), self.test, self.validation or ()):
            for part in rows[images:]:
                for piece in lazy_images.pieces(part):
                    checksum = zlib.crc32(piece.data, checksum)
        return f"{checksum:08x}"

    def __repr__(self) -> str:
        return self.description


def _weighted(clients: dict[str, Rows], weights: dict[str, np.ndarray] | None) -> dict[str, Any]:
    return {name: (*rows, weights[name]) for name, rows in clients.items()} if weights else clients
