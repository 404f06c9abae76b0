"""From a source's pooled rows to clients, held-out rows and blocks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data import domains, model_inputs
from fed_data.federated_data import Block, FederatedData, Rows, TrainedRows
from fed_data.images.cache import CachedImages
from fed_data.lazy_images import subset
from fed_data.options import Options
from fed_data.partitioning import blocks, fingerprints, splits
from fed_data.partitioning.splits import TEST, TRAIN, VALIDATION
from fed_data.phrases import counted, key, listing
from fed_data.preprocessing import fitted_bytes, fitting, labels, multi_output, sample_weights
from fed_data.raw_examples import Examples

_FAR_OUTSIDE = 1e12  # Of a domain, which is scaled to about 1. Float32 still holds its square.


def federate(
    examples: Examples, options: Options, seed: int, trained: Sequence[TrainedRows] = ()
) -> FederatedData:
    """Splits, partitions and encodes. Nothing is fitted to rows outside the training set."""
    model_inputs.refuse_unused(examples, options)
    reconstructs, declared = options.task == "reconstruction", None
    if is_several := multi_output.applies(examples, options):
        y, class_names = multi_output.encode(examples, options)
    else:
        declared = domains.declare(examples, options) if options.domains else None
        y, class_names = declared.labels if declared else labels.encode(examples, options)
    strata = y if class_names or is_several else _deciles(y)
    seen = fingerprints.seen(examples, trained)
    parts, owners, ids, partition, on_groups = splits.assign(examples, strata, options, seed, seen)
    record = fingerprints.trained_rows(examples, parts == TRAIN)
    phases, block_names = blocks.assign(examples, y, class_names, options)

    # In this order each part, each client and each client's block is a view of one array.
    order, on_targets = np.lexsort((phases, owners, parts)), list[str]()
    order = order[parts[order] != splits.LEFT_OUT]
    if not class_names and not declared and not is_several:
        usable, on_targets = fitting.usable_targets(examples, y, options)
        order = order[usable[order]]
    elif examples.kind != "table" and options.outliers == "limit":
        options.refuse("outliers", because=f"on classes of {examples.kind}")
    window, history, on_windows = model_inputs.windows_of(examples, options, parts)
    order = order if history is None else order[history[order, 0] >= 0]
    parts, owners, phases = parts[order], owners[order], phases[order]
    train, validation, test = (np.flatnonzero(parts == p) for p in (TRAIN, VALIDATION, TEST))
    if not len(train) or not len(test):
        raise UserError(
            f"The {'test' if len(train) else 'training'} set of {examples.source} is empty."
        )
    held_out = fingerprints.held_out(examples, y, order[test], order[validation], window=window)
    spans = lambda rows: _spans(rows, owners, ids)

    client_rows = [order[span] for span in spans(train).values()]
    encoder, notes = (
        declared.features if declared else fitting.features(examples, client_rows, options)
    )
    x = model_inputs.encoded(encoder, (declared or examples).x, order, history, options)
    if reconstructs:
        class_names, (y, target) = (), model_inputs.as_targets(x, encoder)
    elif class_names:
        y, target = y[order], None
    else:
        columns = y.reshape(len(y), -1)
        target = (declared and declared.target) or fitting.scaler(
            [columns[own] for own in client_rows], options.standardize
        )
        y = target(columns[order])
    if declared:  # No single value may make a score infinite, and so decide how a private run ends.
        for array in (x, y):
            if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                array.clip(-_FAR_OUTSIDE, _FAR_OUTSIDE, array)
    mean, scale = (0.0, 1.0) if target is None else map(_one_or_each, (target.mean, target.scale))
    weights = None
    if examples.weights is not None:
        weights, on_weights = sample_weights.normalized(examples, order[train])
        notes.append(on_weights)
    if class_names and y.ndim == 1 and len(unseen := np.setdiff1d(y[len(train) :], y[train])):
        notes.append(_unseen_labels([class_names[c] for c in unseen], class_names))

    def take(rows: slice | np.ndarray) -> Rows:
        return subset(x, rows), subset(y, rows)

    def by_client(rows: np.ndarray) -> dict[str, Rows]:
        return {name: take(span) for name, span in spans(rows).items()}

    def weights_of(rows: np.ndarray) -> dict[str, np.ndarray] | None:
        return None if weights is None else {n: weights[span] for n, span in spans(rows).items()}

    def block(index: int, name: str) -> Block:
        own, checked, tested = (rows[phases[rows] == index] for rows in (train, validation, test))
        if not len(own):
            raise UserError(f"Block {name!r} has no training rows; use other blocks or `split`.")
        checks = take(checked) if len(validation) else None
        return Block(name, by_client(own), len(own), take(tested), checks, weights_of(own))

    sizes = [len(rows) for rows in client_rows]
    held = f"{len(validation):,} validation and " if len(validation) else ""
    summary = [
        f"{examples.source}: {counted(len(sizes), 'client')} ({partition}) with "
        f"{counted(len(train), 'training row')}, {min(sizes):,} to {max(sizes):,} each; "
        f"{held}{counted(len(test), 'test row')}.",
        f"Features: {'x'.join(map(str, x.shape[1:]))} ({examples.kind}).",
        _task(y.shape, class_names, is_several, reconstructs),
        *on_windows,
        *on_groups,
        *model_inputs.notes(x, y, encoder),
        *([f"{len(block_names)} blocks: {listing(block_names)}."] if block_names else []),
        *(["Only rows that the model was not trained on are held out."] if seen.any() else []),
    ]
    return FederatedData(
        clients=by_client(train),
        test=take(slice(test[0], None)),
        validation=take(slice(len(train), test[0])) if held else None,
        client_test=by_client(test),
        client_validation=by_client(validation),
        task="classification" if class_names else "regression",
        kind=examples.kind,
        class_names=class_names,
        target_mean=mean,
        target_scale=scale,
        blocks=tuple(block(index, name) for index, name in enumerate(block_names)),
        encoder=encoder,
        description=" ".join([*summary, *examples.notes, *notes, *on_targets]),
        trained=record,
        held_out=held_out,
        partition=partition,
        trained_before=bool(seen.any()),
        sample_weights=weights_of(train),
        window=window,
        reconstructs=reconstructs,
        has_domains=declared is not None,
        picture_levels=examples.x.levels if isinstance(examples.x, CachedImages) else None,
        image_digest=fingerprints.of_images(examples, order),
        setup_bytes=0 if declared else fitted_bytes.count(encoder, target, class_names),
    )


def _task(shape: tuple[int, ...], names: Sequence[str], several: bool, reconstructs: bool) -> str:
    if reconstructs:
        return "The model is to reconstruct its features."
    if several:
        return f"{shape[1]:,} labels, each 0 or 1." if names else f"{shape[1]:,} targets."
    return f"{len(names):,} classes: {listing(map(repr, names), 5)}." if names else "Regression."


def _one_or_each(values: tuple[float, ...]) -> float | tuple[float, ...]:
    return values[0] if len(values) == 1 else values


def _unseen_labels(unseen: list[str], class_names: Sequence[str]) -> str:
    """Returns a note on labels that no training row has. Raises if only their spelling is new."""
    lacking = f"No training row has the label {listing(unseen)}"
    if set(map(key, unseen)) == set(map(key, {*class_names} - {*unseen})):
        raise UserError(
            f"{lacking}, but for case or a last period. Take the label out of "
            "`categorical_columns`, in which those count."
        )
    return f"{lacking}."


def _spans(rows: np.ndarray, owners: np.ndarray, ids: list[str]) -> dict[str, slice]:
    """Returns each client's range of `rows`, in which a client's rows are consecutive."""
    found, firsts, sizes = np.unique(owners[rows], return_index=True, return_counts=True)
    ranges = zip(found.tolist(), rows[firsts].tolist(), sizes.tolist())
    return {ids[owner]: slice(first, first + size) for owner, first, size in ranges if owner >= 0}


def _deciles(y: np.ndarray) -> np.ndarray:
    """`pd.qcut` rounds its edges differently in each version of pandas, and so would a split."""
    edges = np.unique(np.percentile(y, 100 * np.linspace(0, 1, 11)))
    return pd.cut(y, edges, labels=False, include_lowest=True) if len(edges) > 1 else y * np.nan
