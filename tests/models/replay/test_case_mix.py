import numpy as np
import pytest

from tests.models.replay.wards import SCHEMA, member, release, visits
from wardmesh.experiments.bench.learner.case_mix import true_shares
from wardmesh.models.driver import close_window
from wardmesh.models.encoding import Encoding
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.strategy import RELEASE, Message, Rejected
from wardmesh.streams.records import Records


@pytest.mark.parametrize("repeats", [0, 1500])
def test_a_peers_intervals_cover_the_shares_of_all_its_visits(repeats):
    us, covered, widths = member(), [], []
    for seed in range(6):
        first, again = visits(2500, seed), visits(repeats, 100 + seed, ages=(70, 100))
        peer = member(f"peer{seed}", budget=Budget(releases_per_patient=1, repeats=True))
        [send], _ = close_window(peer, 1, [first], peer.noise, [(again, np.ones(repeats))] * bool(repeats))
        us.receive(Message("peer", RELEASE, send.body))
        shares = us.case_mixes()["peer"].shares
        for key, true in true_shares(Encoding(SCHEMA), Records.concat([first, again])).items():
            covered.append(shares[key].low <= true <= shares[key].high)
            widths.append(shares[key].high - shares[key].low)
    assert np.mean(covered) > 0.94
    assert np.median(widths) < 0.1


@pytest.mark.parametrize("visits_part", [None, {}, {"counts": np.array([1e20, 0.0])}, {"counts": np.ones(2)}])
def test_malformed_visits_are_rejected(visits_part):
    message = release(member("peer"), visits(300, 0))
    message.body["sums"]["visits"] = visits_part
    with pytest.raises(Rejected):
        member().receive(message)
