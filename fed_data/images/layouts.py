"""Finds the pictures under a folder, and reads clients, classes and the split off their paths."""

import collections
import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from fed_core.errors import UserError
from fed_data.images.decoding import SUFFIXES
from fed_data.phrases import key

_MAX_DEPTH = 6
_STRAY_SHARE = 0.1  # Fewer pictures than this beside the folders are logos and previews.
_SPLIT = re.compile(
    r"(?:(?P<prefix>.*)[-_ ])?(?:(?P<train>train)|(?P<test>test)|val|valid|validation|dev)(?:ing)?"
    r"(?:[-_ ]?(?:set|data|images))?",
    re.IGNORECASE,
)
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_RUN_FILE = "run.json"  # Marks a run's folder, whose figures are no data.
LAYOUTS = "CLASS/a.jpg, or CLIENT/CLASS/a.jpg"


class Picture(NamedTuple):
    """A picture's path, and the names of the folders that may be its split, client or class."""

    path: str
    folders: tuple[str, ...]


class Found(NamedTuple):
    """What is under a folder, in the order of the names. Hidden and system files are left out."""

    pictures: list[Picture]
    others: list[str]  # By their paths from that folder.


class Layout(NamedTuple):
    """The training and test pictures. `folders` is (), (class,) or (client, class) in all."""

    train: list[Picture]
    test: list[Picture]
    unread: list[str]


def scan(root: Path, skipped: Path | None = None) -> Found:
    """Lists a folder and those under it, through links too. A file is listed as itself."""
    found = Found([], [])
    if not root.is_dir():
        return Found([Picture(str(root), ())] if root.suffix.lower() in SUFFIXES else [], [])
    outside = {_identity(skipped)} if skipped and skipped.exists() else set()

    def visit(folder: str, names: tuple[str, ...], above: set[tuple[int, int]]) -> None:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        if names and any(entry.name == _RUN_FILE for entry in entries):
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
                continue
            if not entry.is_dir() and entry.name.lower().endswith(SUFFIXES):
                found.pictures.append(Picture(entry.path, names))
            elif not entry.is_dir() or len(names) == _MAX_DEPTH or not os.access(entry, os.R_OK):
                found.others.append(os.path.join(*names, entry.name))
            elif (identity := _identity(entry)) not in above:
                name = unicodedata.normalize("NFC", entry.name)
                visit(entry.path, (*names, name), above | {identity})

    visit(str(root), (), outside | {_identity(root)})
    return found


def _identity(folder: os.PathLike) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def layout(root: Path, found: Found, tested: Found | None, *, has_classes: bool) -> Layout:
    """Decides which folders are splits, clients and classes. `tested` is a separate test folder."""
    unread = [*found.others, *(tested.others if tested else ())]
    train, test = _split(found.pictures, unread)
    if tested and test:
        raise UserError(f"{root} has a test set of its own; remove `test`.")
    train, test = (_at_one_depth(each, unread) for each in (train, tested[0] if tested else test))
    depth = len(train[0].folders)
    while depth > has_classes and len({each.folders[-depth] for each in train}) == 1:
        depth -= 1  # A folder around everything, as unpacking an archive leaves.
    if not has_classes <= depth <= 2:
        remedy = "" if depth else " For an autoencoder, give `task='reconstruction'`."
        raise UserError(
            f"{train[0].path} is in {'too many folders' if depth else 'no folder'} under {root}. "
            f"Lay the pictures out as {LAYOUTS}.{remedy}"
        )
    if test and has_classes and not test[0].folders:
        raise UserError(
            f"The test picture {test[0].path} is in no folder of a class. Sort the test pictures "
            "as those for training, or name only the training folder in `source`."
        )
    last = lambda each: Picture(each.path, each.folders[max(0, len(each.folders) - depth) :])
    return Layout(list(map(last, train)), list(map(last, test)), unread)


def class_spellings(pictures: list[Picture]) -> dict[str, str]:
    """Returns each folder's class. Cat and cat are one, unless some folder holds them both."""
    spellings, beside = collections.defaultdict(list), collections.defaultdict(set)
    parents = collections.Counter(
        (each.path.rsplit(os.sep, 2)[0], each.folders[-1]) for each in pictures
    )
    for (parent, name), _ in parents.most_common():
        spellings[key(name)].append(name)
        beside[parent, key(name)].add(name)
    distinct = {alike for (_, alike), names in beside.items() if len(names) > 1}
    return {
        name: name if alike in distinct else names[0]
        for alike, names in spellings.items()
        for name in names
    }


def _split(pictures: list[Picture], unread: list[str]) -> tuple[list[Picture], list[Picture]]:
    """Finds a level of folders such as train and test, and takes it out of the paths."""
    for level in range(max(len(each.folders) for each in pictures)):
        names = {each.folders[level] for each in pictures if len(each.folders) > level}
        matches = {name: match for name in names if (match := _SPLIT.fullmatch(name))}
        trains, tests = ({n for n, m in matches.items() if m[role]} for role in ("train", "test"))
        # A "train" folder among other names, with no test folder, is a class: the vehicle.
        if trains and (tests or (len(trains) == 1 and len(matches) == len(names))):
            break
    else:
        return pictures, []
    train: list[Picture] = []
    test: list[Picture] = []
    for path, folders in pictures:
        if len(folders) <= level:
            unread.append(path)
        elif (name := folders[level]) in trains or name in tests:
            # Beside bern_train and basel_train, the rest of a name tells whose it is.
            own = (matches[name]["prefix"] or name,) if len(trains) > 1 else ()
            picture = Picture(path, (*folders[:level], *own, *folders[level + 1 :]))
            (train if name in trains else test).append(picture)
        else:
            unread.append(os.path.join(*folders[: level + 1]))
    return train, test


def _at_one_depth(pictures: list[Picture], unread: list[str]) -> list[Picture]:
    """Leaves out a few pictures that lie beside the folders, and refuses any other mixture."""
    if not pictures:
        return []
    [(depth, count)] = collections.Counter(len(each.folders) for each in pictures).most_common(1)
    usual = [each for each in pictures if len(each.folders) == depth]
    odd = [each for each in pictures if len(each.folders) != depth]
    # A folder that has pictures and no folders of them is a class or a client, never a stray.
    inner = {each.folders[:level] for each in usual for level in range(depth)}
    misplaced = [each for each in odd if each.folders not in inner]
    if misplaced or len(odd) > max(1, _STRAY_SHARE * count):
        raise UserError(
            f"{(misplaced or odd)[0].path} and {usual[0].path} lie at different depths. Lay all "
            f"the pictures out alike: as {LAYOUTS}."
        )
    unread += [each.path for each in odd]
    return usual
