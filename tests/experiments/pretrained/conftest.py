import numpy as np
import pandas as pd
import pytest
import tiny_bases


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps fedlean's cache out of the user's. The hub's client has found its own folder by now."""
    import huggingface_hub.constants  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bases.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def reviews():
    """Six writers' texts of 2 to 10 words, in which two words give the label."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(400):
        mood = rng.choice(["good", "bad"])
        words = [mood, mood, *rng.choice(tiny_bases.WORDS[5:], rng.integers(9))]
        rows.append((f"w{rng.integers(6)}", " ".join(rng.permutation(words)).capitalize(), mood))
    return pd.DataFrame(rows, columns=["client", "text", "label"])
