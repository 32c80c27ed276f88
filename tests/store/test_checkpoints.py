import torch
from hypothesis import given
from hypothesis import strategies as st

from gpurun.store import checkpoints
from gpurun.store.folder import RunFolder

KEYS = st.sampled_from(["a", "b", "a/b", "", "1", "$tensor", "$tuple", 1, 2.5, None, (1, "a")])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers(0, 9), max_size=3).map(torch.tensor)
)
STATES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(STATES)
def test_any_nested_state_comes_back_as_it_was(tmp_path, state):
    folder = RunFolder(tmp_path)
    checkpoints.save(folder, {"progress": {}, "own": state})
    assert repr(checkpoints.load(folder, print)["own"]) == repr(state)
