import numpy as np
import pandas as pd
import pytest

from optap.query.grouping import Groups


@pytest.mark.parametrize(
    "keys", ["a", "t", "fta", "abcdeg"], ids=["number", "text", "mixed", "more keys than fit int64"]
)
@pytest.mark.parametrize("count", [0, 4000])
def test_groups_are_those_of_pandas_in_sorted_order(keys, count):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({key: random.integers(-(2**62), 2**62, count) for key in "abcdeg"})
    rows = rows.assign(f=rows["b"] > 0, t=pd.Categorical.from_codes(rows["c"] % 3, ["z", "x", "y"]))
    rows = pd.concat([rows, rows[::3]], ignore_index=True)
    groups = Groups(rows, list(keys))
    assert groups.codes.tolist() == rows.astype({"t": str}).groupby(list(keys)).ngroup().tolist()
    assert groups.keys.take(groups.codes).reset_index(drop=True).equals(rows[list(keys)])
