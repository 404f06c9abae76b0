"""The one check of which methods go together, for `build_fed_avg` and for the commands.

Each part of a round has traits: what it needs of the others, and what it does to them. A conflict
is a pair of traits. Its message names the two parts in the words of whoever gave them.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from fed_core import delivery, optimizers, validity
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.aggregation import tff_adapter
from simple_fedavg.aggregation.mean import MeanFactory, MeanOfFewFactory
from simple_fedavg.aggregation.private_mean import PrivateMeanFactory
from simple_fedavg.aggregation.robust.factory import RobustFactory
from simple_fedavg.aggregation.robust.mixing import NearestNeighbours
from simple_fedavg.aggregation.sampling import ImportanceSamplingFactory, UniformSamplingFactory
from simple_fedavg.attacks.kinds import Attack
from simple_fedavg.clients.rule import ClientRule, does_more_than_steer, overrides, report_bytes
from simple_fedavg.rounds import Round

Role = Literal[
    "aggregator",
    "algorithm",
    "attack",
    "buffer",
    "client_optimizer",
    "codec",
    "cohort",
    "ditto_strength",
    "downlink",
    "local_layers",
    "model",
    "privacy",
    "replay",
    "sampler",
    "subspace",
]
_MOST_ZEROS, _MOST_ERROR = 1 / 3, 1.0  # The most `Distortion` under a rule that `selects`.
_SOME_WEIGHTS = (tf.TensorSpec([3, 2]),)


@dataclasses.dataclass(frozen=True)
class Methods:
    """The methods of a round. None of them needs the data or the model to be built."""

    rule: ClientRule = dataclasses.field(default_factory=ClientRule)
    client_optimizer: tff.learning.optimizers.Optimizer | None = None
    server_optimizer: tff.learning.optimizers.Optimizer | None = None
    aggregator: tff.aggregators.AggregationFactory | None = None
    attack: Attack | None = None
    has_subspace: bool = False
    has_local_layers: bool = False
    has_ditto: bool = False
    has_dp_sgd: bool = False
    has_relay: bool = False
    has_buffer: bool = False
    has_probabilities: bool = False  # Whether cohorts have their own, as those by size do.


class Trait(NamedTuple):
    """Something that a part needs or does. `text` follows the part's name in a sentence."""

    role: Role
    text: str


_NEEDS_EXACT = Trait("algorithm", "needs every client's exact update at the server")
_NEEDS_WHOLE = Trait("algorithm", "needs whole updates")
_NEEDS_STEP_SUM = Trait("algorithm", "divides an update by the sum of its step sizes")
_NEEDS_DECODED = Trait("algorithm", "tells each client what the server decoded of its update")
_KEEPS_OPTIMIZER = Trait("algorithm", "keeps the optimizer's momentum from earlier rounds")
_REPORTS = Trait("algorithm", "has its clients send a report, such as how many steps they took")
_SEES_WEIGHT = Trait("algorithm", "lets the server learn the clients' total weight")
_REMEMBERS = Trait("algorithm", "takes each update to start from the server's current state")
_SUMS_DECODED = Trait("algorithm", "adds up the decoded updates with the clients' own weights")
_ADAPTIVE = Trait("client_optimizer", "is an adaptive optimizer, which has no such sum")
_CODES = Trait("codec", "compresses the updates")
_CODES_SUM = Trait("codec", "is right only as a sum over the clients")
_CODES_JOINTLY = Trait("codec", "has no message that can be read by itself")
_FACTORS = Trait("codec", "factors each layer's matrix")
_SPARSE = Trait("codec", "makes them mostly zeros")
_NOISY = Trait("codec", "makes them mostly noise")
_SAMPLES = Trait("sampler", "leaves most updates out and enlarges the others by 1/p")
_COMBINES = Trait("aggregator", "replaces their plain mean")
_VOTES = Trait("aggregator", "takes a robust vote over each client's own update")
_OWN_CODE = Trait("aggregator", "has its own code, of one bit for each weight")
_SELECTS = Trait("aggregator", "selects among the clients' values")
_UNWEIGHTED = Trait("aggregator", "takes no weights")
_PRIVATE = Trait("privacy", "makes one shared model differentially private, and nothing else")
_PRIVATE_SUM = Trait("privacy", "gives the server only a differentially private sum")
_CLIPS_EACH = Trait("privacy", "must clip each client's update on its own, with equal weights")
_PROJECTS = Trait("subspace", "sends and steps only the updates' projections, which are vectors")
_REPLAYS_MATRICES = Trait("replay", "models each layer's matrix")
_LOCAL = Trait("local_layers", "keeps a part of the model at each client")
_DITTO = Trait("ditto_strength", "pulls a model of each client's own towards a whole global one")
_STATISTICS = Trait("model", "keeps statistics of its data, as BatchNormalization does")
_CONSTRAINED = Trait("model", "has weights with constraints")
_FORGES = Trait("attack", "forges updates after the server's share has been computed from them")
_READS_OTHERS = Trait("attack", "lets its clients read the others' updates")
_BY_SIZE = Trait("cohort", "is unbiased only with a weight for each client")
_BUFFERS = Trait("buffer", "takes the mean of stale messages, in the order in which they come")
_RELAYS = Trait("downlink", "lets clients take the plain mean of the others' messages")

_ALONE = "use a codec that each client runs alone, such as eden, without error feedback"
_DENSER = "use a denser codec, such as eden at 1 bit, or nearest-neighbour mixing"
_FED_NOVA = "use FedNova or FedAvg"
_ONE_BY_ONE = "use a codec that each client runs alone, with classic error feedback or none"
# Each pair of traits that cannot go together, with a way out besides removing one of the two.
_CONFLICTS: list[tuple[Trait, Trait, str]] = [
    (_STATISTICS, _PRIVATE, "use LayerNormalization or GroupNormalization"),
    (_REPORTS, _PRIVATE_SUM, ""),
    (_SEES_WEIGHT, _PRIVATE_SUM, "protect examples by DP-SGD"),
    (_LOCAL, _PRIVATE, "fine-tune the exported model"),
    (_DITTO, _PRIVATE, "fine-tune the exported model"),
    (_READS_OTHERS, _PRIVATE_SUM, "use sign_flip, label_flip or gaussian"),
    (_CLIPS_EACH, _CODES_SUM, _ALONE),
    (_CLIPS_EACH, _SAMPLES, "draw a smaller cohort"),
    (_BY_SIZE, _CLIPS_EACH, "draw a Poisson cohort"),
    (_BY_SIZE, _UNWEIGHTED, "draw the cohort uniformly"),
    (_DITTO, _LOCAL, ""),
    (_NEEDS_STEP_SUM, _ADAPTIVE, "give the clients SGD, with or without momentum"),
    (_NEEDS_STEP_SUM, _KEEPS_OPTIMIZER, ""),
    (_NEEDS_EXACT, _CODES, "use Scallion, FedNova or FedAvg"),
    *((_NEEDS_EXACT, other, _FED_NOVA) for other in (_SAMPLES, _COMBINES, _FORGES)),
    *((_NEEDS_DECODED, other, "") for other in (_SAMPLES, _COMBINES, _PROJECTS, _FORGES)),
    (_NEEDS_DECODED, _CODES_SUM, _ALONE),
    (_NEEDS_WHOLE, _PROJECTS, _FED_NOVA),
    (_REPLAYS_MATRICES, _PROJECTS, "send the change instead"),
    (_FACTORS, _PROJECTS, "use another codec, such as eden"),
    (_CONSTRAINED, _PROJECTS, ""),
    (_REPORTS, _VOTES, ""),
    (_VOTES, _SAMPLES, "draw a smaller cohort"),
    (_OWN_CODE, _CODES, ""),
    (_VOTES, _CODES_SUM, _ALONE),
    (_SELECTS, _SPARSE, _DENSER),
    (_SELECTS, _NOISY, _DENSER),
    (_BY_SIZE, _SUMS_DECODED, "draw the cohort uniformly"),
    *(
        (_BUFFERS, other, "")
        for other in (_PRIVATE, _SAMPLES, _COMBINES, _FORGES, _BY_SIZE, _RELAYS)
    ),
    (_BUFFERS, _REMEMBERS, _FED_NOVA),
    *((_RELAYS, other, "") for other in (_PRIVATE_SUM, _SAMPLES, _COMBINES)),
    *((first, _CODES_JOINTLY, _ONE_BY_ONE) for first in (_BUFFERS, _RELAYS)),
]


class Conflict(UserError):
    """Two methods do not go together."""

    def __init__(self, first: Trait, second: Trait, way_out: str, names: Mapping[str, str]) -> None:
        self._first, self._second, self._way_out, self._names = first, second, way_out, names
        self.roles = first.role, second.role
        super().__init__(self.worded({}))

    def worded(self, names: Mapping[str, str]) -> str:
        """Returns the message, with these names for the parts in each `Role`."""
        first, second = ({**self._names, **names}[t.role] for t in (self._first, self._second))
        return (
            f"{first} {self._first.text}, and {second} {self._second.text}. "
            f"Remove one of them{self._way_out and f', or {self._way_out}'}."
        )


def check(methods: Methods, built: Round | None = None) -> None:
    """Raises the first `Conflict`. The `built` round adds the traits of its model."""
    found = dict(_of_algorithm(methods))
    found |= _of_uplink(methods.aggregator)
    found |= _of_others(methods)
    found |= _of_round(built) if built else {}
    for first, second, way_out in _CONFLICTS:
        if first in found and second in found:
            names = {str(trait.role): found[trait] for trait in (first, second)}
            raise Conflict(first, second, way_out, names)


_Named = Iterator[tuple[Trait, str]]  # Traits, each with the name of the part that has it.


def _having(name: str, traits: Mapping[Trait, object]) -> _Named:
    return ((trait, name) for trait, holds in traits.items() if holds)


def _of_algorithm(methods: Methods) -> _Named:
    rule = methods.rule
    server_keeps = tf.nest.flatten(rule.server_specs(_SOME_WEIGHTS))
    traits = {
        _NEEDS_EXACT: overrides(rule, "receive"),
        _NEEDS_WHOLE: overrides(rule, "receive") or any(spec.shape.rank for spec in server_keeps),
        _NEEDS_STEP_SUM: rule.uses_step_sum,
        _NEEDS_DECODED: overrides(rule, "after_upload"),
        _SUMS_DECODED: overrides(rule, "after_upload") and rule.reports_changes,
        _REMEMBERS: server_keeps,
        _KEEPS_OPTIMIZER: rule.keeps_optimizer,
        _REPORTS: report_bytes(rule, _SOME_WEIGHTS),
        _SEES_WEIGHT: does_more_than_steer(rule),
    }
    return _having(type(rule).__name__, traits)


def _of_uplink(layer: tff.aggregators.AggregationFactory | None) -> _Named:
    """Yields the traits of an aggregator, and of those inside it."""
    name, inner = type(layer).__name__, getattr(layer, "inner", None)
    if layer is None or type(layer) in (MeanFactory, MeanOfFewFactory):
        return
    if isinstance(layer, ImportanceSamplingFactory | UniformSamplingFactory):
        yield _SAMPLES, name
    elif isinstance(layer, PrivateMeanFactory):
        yield from _having(name, dict.fromkeys([_PRIVATE, _PRIVATE_SUM, _CLIPS_EACH], True))
        yield _COMBINES, name
    elif isinstance(layer, RobustFactory):
        yield from _of_robust(layer)
    elif isinstance(layer, MeanFactory) or tff_adapter.is_foreign(layer):
        yield _COMBINES, "the aggregator"
    else:
        traits = {
            _CODES: True,
            _CODES_SUM: not delivery.delivers_each(layer),
            _CODES_JOINTLY: not getattr(layer, "has_messages", False),
            _FACTORS: getattr(layer, "needs_matrices", False),
        }
        yield from _having(name, traits)
    yield from _of_uplink(inner)


def _of_robust(robust: RobustFactory) -> _Named:
    rule, inner = robust.rule, robust.inner
    selects = rule.selects and not isinstance(robust.mixing, NearestNeighbours)
    traits = {_VOTES: True, _COMBINES: True, _OWN_CODE: not rule.takes_codec, _SELECTS: selects}
    yield from _having(type(rule).__name__, traits | {_UNWEIGHTED: True})
    if selects and isinstance(inner, delivery.DeliveringFactory) and inner.delivers_each:
        error, zeros = inner.distortion()
        yield from _having("the codec", {_SPARSE: zeros > _MOST_ZEROS, _NOISY: error > _MOST_ERROR})


def _of_others(methods: Methods) -> _Named:
    optimizer, attack = methods.client_optimizer, methods.attack
    for trait, name, holds in [
        (_ADAPTIVE, "client_optimizer", not isinstance(optimizer, optimizers.SGD | None)),
        (_REPLAYS_MATRICES, "replay", getattr(methods.server_optimizer, "needs_matrices", False)),
        (_PROJECTS, "subspace", methods.has_subspace),
        (_LOCAL, "local_layers", methods.has_local_layers),
        (_DITTO, "Ditto", methods.has_ditto),
        (_PRIVATE, "dp_sgd", methods.has_dp_sgd),
        (_BUFFERS, "A buffer", methods.has_buffer),
        (_RELAYS, "Relay", methods.has_relay),
        (_FORGES, "the attack", attack),
        (_READS_OTHERS, "The attack", attack and attack.sees_others),
        (_BY_SIZE, "A cohort drawn by size or other probabilities", methods.has_probabilities),
    ]:
        yield from _having(name, {trait: holds})


def _of_round(built: Round) -> _Named:
    """Yields what shows only once the model is traced, and a TFF aggregator is created."""
    constrained = any(weight.constraint for weight in built.model.keras_model.trainable_weights)
    yield from _having(
        "The model", {_STATISTICS: built.training.statistics, _CONSTRAINED: constrained}
    )
    private = built.aggregation.privacy is not validity.Privacy.NONE
    traits = dict.fromkeys([_PRIVATE, _PRIVATE_SUM, _CLIPS_EACH], private)
    yield from _having("the aggregator", traits | {_UNWEIGHTED: not built.aggregation.weighted})
