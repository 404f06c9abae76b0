"""Recognizes TFF's differentially private aggregation, which some combinations would void."""

from fed_core.imports import tff


def is_private(process: tff.templates.AggregationProcess) -> bool:
    """Tells whether a `DifferentiallyPrivateFactory` made the process, or any process in it."""
    reports = lambda t: isinstance(t, tff.StructType) and "dp_query_metrics" in dir(t)
    return tff.types.contains(process.next.type_signature.result.measurements, reports)
