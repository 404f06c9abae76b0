"""Reads the JSON shards that LEAF's preprocessing writes (github.com/TalwalkarLab/leaf)."""

import collections
import json
import os
import re
from pathlib import Path
from typing import Any

from fed_core.errors import UserError
from fed_data import text_files
from fed_data.phrases import listing
from fed_data.readers import texts
from fed_data.readers.arrays import Part, part

# LEAF drops the test windows of Shakespeare that overlap a training window, but still counts them.
_OVERLAPPING_WINDOWS = 79
_TWEET_DATE = re.compile(r"\w{3} \w{3} \d\d [\d:]{8} \w{3} \d{4}")
_CELEBA_FOLDER = Path("raw", "img_align_celeba")
_CELEBA_SHAPE = (84, 84, 3)  # As LEAF's reference model resizes them.


def read(path: Path) -> list[Part]:
    """One shard, `{"users": [...], "num_samples": [...], "user_data": {id: {"x": , "y": }}}`."""
    shard = _shard(path)
    users, data = [str(user) for user in shard["users"]], shard["user_data"]
    if odd := collections.Counter(users).items() ^ dict.fromkeys(data, 1).items():
        raise UserError(
            f"{path}: users must name each client of user_data once, which is not so for "
            f"{listing(sorted({repr(user) for user, _ in odd}))}."
        )
    for rows in data.values():
        _refuse_reddit(path, rows)
    if "num_samples" in shard:
        for user, count in zip(users, shard["num_samples"], strict=True):
            _check_count(path, user, data[user], count)
    features = [[_text_of_tweet(x) for x in data[user]["x"]] for user in users]
    shape: tuple[int, ...] = ()
    if any(features) and all(texts.is_file_name(x) for rows in features for x in rows):
        features, shape = _picture_paths(path, features), _CELEBA_SHAPE
    parts = (part(str(path), {"x": x, "y": data[u]["y"]}, u) for u, x in zip(users, features))
    return [each._replace(picture_shape=shape) for each in parts]


def _shard(path: Path) -> dict[str, Any]:
    try:
        shard = json.loads(text_files.read(path, "utf-8")[0])
    except RecursionError as error:
        raise _not_leaf(path, "it is nested too deeply") from error
    except json.JSONDecodeError as error:
        raise _not_leaf(path, f"line {error.lineno} is malformed ({error.msg})") from error
    if not (isinstance(shard, dict) and shard.keys() >= {"users", "user_data"}):
        raise _not_leaf(path, "it is no object with users and user_data")
    return shard


def _not_leaf(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is not LEAF's JSON: {cause}. If it is a table, save it as CSV.")


def _text_of_tweet(x: Any) -> Any:
    """A row of Sent140 is its id, date, query, user, text and split. Other rows are kept."""
    is_tweet = isinstance(x, list) and len(x) in (5, 6) and all(isinstance(v, str) for v in x)
    return x[4] if is_tweet and _TWEET_DATE.fullmatch(x[1]) else x


def _refuse_reddit(path: Path, rows: dict[str, Any]) -> None:
    if rows["y"] and isinstance(rows["y"][0], dict) and "subreddit" in rows["y"][0]:
        raise UserError(
            f"{path} is LEAF's Reddit, whose labels are sequences of words. Encode it as arrays of "
            "numbers, and save those as .npz."
        )


def _check_count(path: Path, user: str, rows: dict[str, Any], count: int) -> None:
    is_text = all(isinstance(x, str) for x in rows["x"][:1])
    if count not in (len(rows["y"]), len(rows["y"]) + is_text * _OVERLAPPING_WINDOWS):
        raise UserError(
            f"{path}, client {user!r} has {len(rows['y'])} labels, but num_samples says {count!r}; "
            "the file is damaged. If you changed its rows, remove num_samples."
        )


def _picture_paths(path: Path, names: list[list[str]]) -> list[list[str]]:
    """Finds each client's pictures of CelebA, of which a shard holds only the file names."""
    folder = Path(os.path.abspath(path)).parent.parent / _CELEBA_FOLDER
    if not folder.is_dir():
        raise UserError(
            f"{path} holds the names of files, as LEAF's CelebA does, and there is no folder "
            f"{folder}. Put the pictures there, or a link to their folder."
        )
    return [[os.path.join(folder, name) for name in own] for own in names]
