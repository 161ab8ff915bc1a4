import numpy as np
import pandas as pd

from optap.analysis.explain.pieces import NONE, covering, share_out


def test_sharing_out_moves_no_moment_and_follows_the_weights():
    random = np.random.default_rng(0)
    for _ in range(30):
        edges = 2**60 + np.cumsum(random.integers(1, 1000, 40))
        pieces = pd.DataFrame({"start_ns": edges[::2], "duration_ns": np.diff(edges)[::2]})
        pieces["group"] = random.integers(NONE, 4, len(pieces))
        takers, weights = random.integers(NONE, 5, 8), random.integers(0, 9, 8)
        shared, found = share_out(pieces, pieces["group"], takers, weights)
        origins = covering(pieces, shared["start_ns"])
        assert shared.groupby(origins)["duration_ns"].sum().tolist() == pieces["duration_ns"].tolist()
        for taker in np.flatnonzero((takers >= 0) & (weights > 0)):
            group_ns = pieces.loc[pieces["group"] == takers[taker], "duration_ns"].sum()
            due_ns = group_ns * weights[taker] / weights[takers == takers[taker]].sum()
            assert abs(shared["duration_ns"][found == taker].sum() - due_ns) <= 1
            assert (shared["group"][found == taker] == takers[taker]).all()
