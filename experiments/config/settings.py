"""A run's options: a `Config` as the user gave them, and a `Plan` once the data has filled them."""

import copy
import dataclasses
import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, Self

from experiments.config import (
    byte_sizes,
    fields,
    method_options,
    objects,
    plugins,
    training_options,
)
from experiments.config.data_options import DataOptions
from fed_core.errors import UserError

VALIDATION_FRACTION = 0.1  # Where validation data is needed, and none was asked for.
_SOURCES = ("dataset", "data_dir", "data")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Settings(  # Fields are listed from the last base to the first.
    training_options.RuntimeOptions,
    method_options.PrivacyOptions,
    method_options.RobustnessOptions,
    method_options.NetworkOptions,
    method_options.BlockOptions,
    method_options.DownlinkOptions,
    method_options.UplinkOptions,
    method_options.SamplingOptions,
    training_options.PersonalOptions,
    training_options.OptimizerOptions,
    training_options.RoundOptions,
    training_options.ModelOptions,
    DataOptions,
):
    """A value for every option of a run, unchecked.

    Attributes:
        set_by_user: The options that the user named.
        own_loss: Whether a model's own loss counts. Runs of release 0.1.0 go on without it.
    """

    set_by_user: frozenset[str] = dataclasses.field(default=frozenset(), init=False)
    own_loss: bool = dataclasses.field(default=True, init=False)

    @property
    def plugins(self) -> dict[str, plugins.Plugin]:
        """The user's functions and parts, by the options that they were given to."""
        values = {name: getattr(self, name) for name, each in OPTIONS.items() if each.is_plugin}
        return {
            name: plugins.Plugin(name, value, tuple(self.option or ()))
            for name, value in values.items()
            if objects.is_object(value) or (":" in (value or "") and not self._is_stored(name))
        }

    @property
    def keras_file(self) -> str | None:
        """The path of `--model`, if that is a file."""
        return self.model if isinstance(self.model, str) and self.model.endswith(".keras") else None

    @property
    def is_pretrained(self) -> bool:
        """Whether `--model` names a base to fine-tune, on the hub or in a folder."""
        return bool(self.model_folder) or str(self.model).startswith(training_options.HUB)

    @property
    def model_folder(self) -> str | None:
        """The path of `--model`, if that is a pretrained model's folder."""
        name = self.model if isinstance(self.model, str) and not self.keras_file else ""
        return name if "/" in name and ":" not in name else None

    @property
    def starts_trained(self) -> bool:
        """Whether `--model` brings weights of the user's."""
        return bool(self.keras_file or self.model_folder) or objects.is_built(self.model)

    @property
    def is_robust(self) -> bool:
        """Whether `--aggregator` names a robust rule."""
        return self.aggregator != "mean" and "aggregator" not in self.plugins

    @property
    def is_personal(self) -> bool:
        """Whether the clients of a federated run have models of their own."""
        return self.local_layers not in (None, "0") or self.personalize != "none"

    @property
    def validates(self) -> bool:
        """Whether the run stops, or chooses its model, by validation data."""
        return bool(self.patience) or self.export == "best"

    @property
    def has_budget(self) -> bool:
        """Whether bytes may end the run."""
        return bool(self.byte_budget or self.client_byte_budget)

    def is_from_lean(self, name: str) -> bool:
        """Tells whether `--lean` may set this option."""
        return self.lean and name not in self.set_by_user

    def unmet(self) -> dict[str, fields.Need]:
        """Returns the options that are set and can have no effect, with what each needs."""
        return {
            name: need
            for name in self._changed()
            for need in reversed(OPTIONS[name].needs)
            if not need.holds(self)
        }

    def values(self) -> dict[str, Any]:
        """Returns the options as run.json has them. One that has no effect has its default."""
        unmet = self.unmet()
        found = {n: each.default if n in unmet else getattr(self, n) for n, each in OPTIONS.items()}
        return {name: _recorded(value) for name, value in found.items()}

    def with_values(self, values: Mapping[str, object]) -> Self:
        """Returns a copy with other values, which are not checked."""
        vars(new := copy.copy(self)).update(values)
        return new

    def typed(self, name: str) -> str:
        """Returns an option in its user's words: as `--lean`, if that stood for it."""
        if self.is_from_lean(name) and getattr(self, name) != OPTIONS[name].default:
            return "--lean"
        return flag(name, _recorded(getattr(self, name)))

    def _is_stored(self, name: str) -> bool:
        return name == "model" and bool(self.keras_file or self.is_pretrained)

    def _changed(self) -> Iterator[str]:
        values = ((name, getattr(self, name)) for name in OPTIONS)
        return (n for n, value in values if objects.is_object(value) or value != OPTIONS[n].default)


GROUPS = Settings.__bases__[::-1]
OPTIONS = {name: each for group in GROUPS for name, each in fields.declared(group).items()}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Config(Settings):
    """What a user asks of a run. It refuses what is plainly wrong, and what could have no effect.

    None leaves an option to the data, or turns its feature off.
    """

    def __new__(cls, **keywords: object) -> Self:
        self = super().__new__(cls)
        vars(self)["set_by_user"] = frozenset(checked(keywords))
        return self

    @classmethod
    def of(cls, *parts: Mapping[str, Any]) -> Self:
        """Returns the config of these keywords. A later part overrides an earlier one."""
        return cls(**{name: value for part in parts for name, value in part.items()})

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in self.set_by_user}
        vars(self).update({name: each.default for name, each in OPTIONS.items()} | checked(given))
        if self.data is not None and (self.dataset or self.data_dir):
            raise UserError("--data names your own files; remove it, or --dataset and --data_dir.")
        for name, need in self.unmet().items():
            raise UserError(f"--{name} needs {need.text}.")
        for applies, message in self._contradictions():
            if applies:
                raise UserError(message)
        if self.is_pretrained:
            adaptive = "client_optimizer" if self.baseline else "server_optimizer"
            usual = {"adapter": "core" if self.lean else "lora", adaptive: "adam"}
            vars(self).update({name: usual[name] for name in usual.keys() - self.set_by_user})
        if self.data is None and not self.dataset:
            vars(self)["dataset"] = "digits"
        if self.validates and self.validation_fraction is None:
            vars(self)["validation_fraction"] = VALIDATION_FRACTION

    def _contradictions(self) -> Iterator[tuple[object, str]]:
        yield (
            self.validates and self.validation_fraction == 0,
            f"--{'patience' if self.patience else 'export'} needs a --validation_fraction above 0.",
        )
        yield (
            self.cycle_average and self.recent_average,
            "Give --cycle_average or --recent_average, not both.",
        )
        yield (
            self.cohort == "by_size" and self.client_weighting == "uniform",
            "--cohort=by_size draws clients by their weight in the mean, and "
            "--client_weighting=uniform makes those all equal. Remove one of them.",
        )
        if self.dp != "none":
            yield (
                not (self.epsilon or self.noise_multiplier),
                ("--dp needs --epsilon or --noise_multiplier."),
            )
            for name in self._changed():
                units, reason = OPTIONS[name].dp
                is_unsafe = self.dp not in units and getattr(self, name) != "none"
                yield is_unsafe, f"With --dp={self.dp}, --{name} {reason}."


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Plan(Settings):
    """What a run does. Every default is filled in, so a None only turns a feature off."""

    metric: str
    class_weights: Literal["none", "balanced"]
    rounds_per_eval: int
    train_clients_per_round: int
    client_epochs_per_round: int
    batch_size: int
    client_learning_rate: float
    server_learning_rate: float
    schedule_rounds: int
    weight_decay: float
    rounds_per_block: int
    attackers: float
    delta: float
    noise_multiplier: float
    byte_budget: int | None
    client_byte_budget: int | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Returns the plan that has these values."""
        vars(plan := object.__new__(cls)).update(vars(settings))
        return plan


def checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's keywords as their flags would give them, without those that are None."""
    found: dict[str, Any] = {}
    has_source = any(_recorded(keywords.get(name)) for name in ("data", "dataset"))
    for name, value in keywords.items():
        if name not in OPTIONS:
            close = difflib.get_close_matches(name, OPTIONS, 1)
            raise UserError(f"There is no option {name}.{close and f' Use --{close[0]}.' or ''}")
        # An empty source makes way for another, which replaces that of a flagfile.
        if value is not None and not (has_source and name in _SOURCES and _recorded(value) == ""):
            is_size = name in method_options.BUDGETS
            found[name] = (
                byte_sizes.parsed(name, value) if is_size else OPTIONS[name].checked(value)
            )
    if pairs := found.get("option"):
        found["option"] = plugins.canonical_options(pairs)
    if found.get("downlink_bits", 0.5).is_integer():  # Folders are named by it.
        found["downlink_bits"] = int(found["downlink_bits"])
    if "output_dir" in found:
        found["output_dir"] = os.path.expanduser(found["output_dir"])
    return found


def recorded(flags: Mapping[str, Any]) -> Settings:
    """Returns the settings that a run.json has."""
    return Settings().with_values({"set_by_user": frozenset(flags), **flags})


def flag(name: str, value: object) -> str:
    """Returns the flag that gives an option this value."""
    if isinstance(value, bool):
        return f"--{'' if value else 'no'}{name}"
    return f"--{name}={fields.joined(value) if isinstance(value, list) else value}"


def flagfile(plan: Settings, names: Collection[str] = OPTIONS) -> str:
    """Returns the flags, or some of them, that repeat a run from any folder, in a new one."""
    lines = []
    for name, value in (pair for pair in plan.values().items() if pair[0] in names):
        if objects.is_object(getattr(plan, name)):
            lines.append(f"# Python gave this in memory. Name its file:\n--{name}=")
        elif name == "option":
            lines += [flag(name, each) for each in value or ()]
        elif value is not None and name != "output_dir":
            lines.append(flag(name, _anchored(plan, name, value)))
    return "\n".join([*lines, ""])


def _anchored(plan: Settings, name: str, value: Any) -> object:
    """Makes a path absolute, and the module of `module:function` if it is a file here."""
    if name in plan.plugins:
        module, _, function = value.rpartition(":")
        path = f"{module.removesuffix('.py')}.py"
        return f"{os.path.abspath(path)}:{function}" if os.path.isfile(path) else value
    is_path = OPTIONS[name].is_path and (name != "model" or plan.starts_trained)
    return os.path.abspath(os.path.expanduser(value)) if is_path else value


def _recorded(value: object) -> object:
    if objects.is_object(value):
        return objects.name_of(value)
    return list(value) if isinstance(value, tuple) else value
