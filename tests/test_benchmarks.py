"""The comparison with TRL has to be fair, and to say when it is not whole."""

import numpy as np
import pytest

from benchmarks import turns
from benchmarks.trl_peer import typical_batches


def test_the_timed_batches_have_the_padding_of_all_batches():
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 4000).astype(int)
    order = np.argsort(lengths.reshape(-1, 200), axis=1) + np.arange(0, 4000, 200)[:, None]
    every = order.reshape(-1, 4)
    timed = np.array(typical_batches(order.ravel().tolist(), lengths, 4, 100))
    assert {tuple(batch) for batch in timed} <= {tuple(batch) for batch in every}
    assert lengths[timed].max(1).mean() == pytest.approx(lengths[every].max(1).mean(), rel=0.02)
    assert lengths[timed].mean() == pytest.approx(lengths[every].mean(), rel=0.02)


def test_a_contender_that_is_killed_between_its_turns_is_reported(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text("import time; time.sleep(60)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(turns, "TURN_SECONDS", 0.05)
    grant = turns._grant

    def grant_and_kill(contender, seconds):
        grant(contender, seconds)
        if contender.name == "second":
            contender.process.kill()

    monkeypatch.setattr(turns, "_grant", grant_and_kill)
    with pytest.raises(SystemExit, match="second was killed by SIGKILL, perhaps for lack of memory"):
        turns.take_turns({"first": ["sleeper"], "second": ["sleeper"]}, tmp_path, beside={})
