"""What updates pass through on their way up: a sampler, a codec and its error feedback."""

from typing import Any

import compression
import simple_fedavg
from experiments.config import fields
from experiments.config.settings import Plan
from experiments.methods import user_parts
from fed_core.errors import UserError
from fed_core.imports import tff


def aggregator(plan: Plan) -> tff.aggregators.WeightedAggregationFactory | None:
    """Returns the codec's factory inside the sampler's; None for the plain mean."""
    inner, seed = _with_feedback(_compression(plan), plan), plan.random_seed
    if (expected := plan.expected_clients_per_round) is None:
        return inner
    if not plan.importance_sampling:
        return simple_fedavg.UniformSamplingFactory(expected, inner, seed=seed)
    return simple_fedavg.ImportanceSamplingFactory(
        expected, inner, max_iterations=plan.j_max_iter_greedy_alg, seed=seed
    )


def _compression(plan: Plan) -> tff.aggregators.WeightedAggregationFactory | None:
    table, name, seed = compression.METHODS, plan.compression, plan.random_seed
    of_codecs = {option for row in table.values() for option in row.options}
    options = {option: value for option in sorted(of_codecs) if (value := getattr(plan, option))}
    if plugin := plan.plugins.get("compression"):
        codec = user_parts.codec(plugin, options)
        return compression.CompressedMeanFactory(codec, seed=seed, measure_error=plan.measure_error)
    if name == "none":
        return None
    if name not in table:
        known = fields.one_of(["none", *table, "module:function"])
        raise UserError(f"--compression must be {known}, not {name!r}.")
    for option in sorted(options.keys() - table[name].options.keys()):
        takers = fields.one_of([other for other, row in table.items() if option in row.options])
        raise UserError(
            f"{plan.typed('compression')} takes no --{option}. Remove that, or set --compression "
            f"to {takers}."
        )
    try:
        return compression.build_aggregator(
            name, **options, seed=seed, measure_error=plan.measure_error
        )
    except UserError as error:  # It begins with the name of the option that is out of range.
        raise UserError(f"With {plan.typed('compression')}, --{error}") from None


def _with_feedback(
    factory: tff.aggregators.WeightedAggregationFactory | None, plan: Plan
) -> tff.aggregators.WeightedAggregationFactory | None:
    """Returns the codec's factory, or the one that has --error_feedback around the same codec."""
    if plan.error_feedback == "none":
        return factory
    if isinstance(factory, compression.PowerSgdFactory) and plan.error_feedback == "classic":
        raise UserError("--compression=powersgd has its own feedback; remove --error_feedback.")
    if type(factory) is not compression.CompressedMeanFactory:
        raise UserError(
            f"--error_feedback needs a codec that each client runs alone, such as topk, and "
            f"{plan.typed('compression')} is not one."
        )
    common: dict[str, Any] = {"seed": plan.random_seed, "measure_error": plan.measure_error}
    if plan.error_feedback == "classic":
        return compression.ErrorFeedbackFactory(factory.codec, decay=plan.feedback_decay, **common)
    return compression.Ef21Factory(factory.codec, **common)
