"""Finds a pretrained model's files, and downloads them. Only JSON and safetensors are read."""

import dataclasses
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

from experiments.config.training_options import HUB
from experiments.pretrained import families
from fed_core.errors import UserError, cause
from fed_data.base_inputs import Pictures, Subwords

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_TOKENIZER, _PREPROCESSOR = "tokenizer.json", "preprocessor_config.json"
_MAX_TOKENS = 128
_PACKAGES = ("huggingface_hub", "keras_hub", "safetensors", "tokenizers")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """A picture's middle square is resized to `resized`, cropped to `side`, and standardized."""

    resized: int
    side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Source:
    """A pretrained model on this machine.

    Attributes:
        name: What `--model` was.
        folder: Holds its files.
        revision: The hub's commit; None for a folder of the user's.
        family_name: Its key in `FAMILIES`.
        digest, num_bytes: The SHA-256 and the size of the files that are used.
    """

    name: str
    folder: Path
    revision: str | None
    family_name: str
    digest: str
    num_bytes: int

    @property
    def family(self) -> families.Family:
        """Its architecture."""
        return families.FAMILIES[self.family_name]

    @property
    def record(self) -> dict[str, str | None]:
        """What a run's folder says of it."""
        return {"revision": self.revision, "sha256": self.digest}

    def inputs(self, max_tokens: int | None) -> Subwords | Pictures:
        """Returns what the data must be turned into."""
        if not self.family.takes_text:
            if max_tokens:
                raise UserError(
                    f"--max_tokens is for text, and --model={self.name} takes pictures."
                )
            return Pictures(self.preprocessing().resized)
        config = _read_json(self.folder / CONFIG)
        if (max_tokens or 0) > (most := config[self.family.positions]):
            raise UserError(f"--model={self.name} takes at most --max_tokens={most}.")
        found = Subwords(
            json.dumps(_read_json(self.folder / _TOKENIZER)),
            max_tokens or min(_MAX_TOKENS, most),
            config["vocab_size"] if self.family.is_causal else 0,
        )
        try:
            found.uncut("a")
        except ValueError as error:
            raise UserError(f"Cannot use {self.folder / _TOKENIZER}: {cause(error)}.") from error
        return found

    def preprocessing(self) -> Preprocessing:
        """Returns that of a model of pictures."""
        try:
            if self.family_name == "resnet":
                own = _read_json(self.folder / CONFIG)["pretrained_cfg"]
                side = own["input_size"][-1]
                resized = int(side / own["crop_pct"])
                return Preprocessing(resized, side, tuple(own["mean"]), tuple(own["std"]))
            own = _read_json(self.folder / _PREPROCESSOR)
            sides = own["size"]["shortest_edge"], own["crop_size"]["height"]
            return Preprocessing(*sides, tuple(own["image_mean"]), tuple(own["image_std"]))
        except (KeyError, TypeError) as error:
            raise UserError(f"--model={self.name} does not say its pictures' {error}.") from error


def find(name: str, revision: str | None = None) -> Source:
    """Returns the model in a folder, or `hf://OWNER/NAME[@REVISION]`, at any given `revision`."""
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise UserError(f"--model={name} needs fedlean's extra `pretrained`: see BUILD.md.")
    on_hub = name.startswith(HUB)

    def fetch(file: str, revision: str | None) -> Path:
        if on_hub:
            return _download(name, file, revision)
        if not (path := Path(name, file).expanduser().absolute()).is_file():
            raise UserError(
                f"--model={name}: there is no file {path}. Give a folder that Transformers or timm "
                f"saved, or a name on the hub as {HUB}OWNER/NAME."
            )
        return path

    config = fetch(CONFIG, revision)
    family = families.name_of(_read_json(config), name)
    revision = config.parent.name if on_hub else None
    more = [_TOKENIZER] if families.FAMILIES[family].takes_text else []
    more += [_PREPROCESSOR] if family == "dinov2" else []
    paths, digest = (
        [config, *(fetch(file, revision) for file in (*more, WEIGHTS))],
        hashlib.sha256(),
    )
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    size = sum(path.stat().st_size for path in paths)
    return Source(name, config.parent, revision, family, digest.hexdigest(), size)


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    repository, _, asked = name.removeprefix(HUB).partition("@")
    try:
        return Path(
            huggingface_hub.hf_hub_download(repository, file, revision=revision or asked or None)
        )
    except errors.HFValidationError:
        raise UserError(f"--model={name} must be as {HUB}OWNER/NAME.") from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"--model={name}: the hub has no such model with a {file}, or it needs a log-in "
            f"(status {error.response.status_code}). Check the name, or set HF_TOKEN."
        ) from None
    except Exception:  # Each layer of the network has errors of its own.
        raise UserError(
            f"--model={name}: cannot download its {file}. Check the name and the network, or "
            "give a folder that holds the model."
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({cause(error)}). Download it again.") from None
