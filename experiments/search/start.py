"""Starts a search. It imports nothing heavy until the request has been checked."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from experiments.jobs import fork_server
from experiments.search import request


def search(keywords: Mapping[str, Any], say: Callable[[str], None]) -> Path:
    """Answers the question of these keywords, and returns the search's folder."""
    asked = request.of(keywords)
    fork_server.start_if_needed(asked.base.runtime, asked.jobs)

    from experiments.search import search as searching

    return searching.run(asked, say)
