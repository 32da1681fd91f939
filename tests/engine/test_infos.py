import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corral.envs.engine.infos import join_infos, pack_infos, split_info
from tests.engine.test_envs import plain

numbers = st.integers(-9, 9) | st.floats(-9, 9) | st.booleans() | st.integers(0, 9).map(np.float32)
values = numbers | st.text(max_size=2) | st.integers(1, 2).map(np.ones) | st.fixed_dictionaries({"x": numbers})
any_infos = st.lists(st.dictionaries(st.sampled_from("ab"), values), min_size=2, max_size=5)
tables = st.lists(st.fixed_dictionaries({"a": st.floats(-9, 9), "b": st.booleans()}), min_size=2, max_size=5)


@given(any_infos | tables, st.integers(1, 4))
def test_infos_survive_packing_joining_and_splitting(infos, cut):
    blocks = [block for block in (infos[:cut], infos[cut:]) if block]
    packed = [pack_infos(dict(enumerate(block)), len(block)) for block in blocks]
    joined = join_infos(packed, [len(block) for block in blocks])
    assert plain(split_info(joined, len(infos))) == plain(infos)
