import pytest

from experiments.comparisons import plan
from experiments.jobs import team


@pytest.fixture(scope="module", autouse=True)
def one_job_in_this_process():
    """A comparison that names no --jobs trains here, which saves the start of its workers."""
    planned = plan.comparison
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "comparison", lambda own, base: planned(own, {"jobs": 1} | base))
        patch.setattr(team.runtimes, "fit_thread_pool", lambda _: True)
        yield
