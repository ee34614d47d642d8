"""The quick paths of the array operations, against the plain way to do each."""

import numpy as np
import pytest

from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util import columns
from gpuprobe.util.columns import find, group_rows, max_by, order_by, sum_by
from tests.support.common import real_trace, steps_of


def cases():
    random = np.random.default_rng(0)
    for _ in range(300):
        length, spread = random.choice([0, 1, 2, 40]), random.choice([2, 30, 10**12])
        keys = random.integers(-1, spread, (3, length))
        yield np.sort(keys) if random.random() < 0.4 else keys


def test_order_by_is_lexsort():
    for keys in cases():
        order = order_by(*keys)
        found = np.arange(keys.shape[1]) if order is None else order
        assert found.tolist() == np.lexsort(keys[::-1]).tolist()


def test_find_gives_the_first_row_and_never_finds_unknown():
    for keys, others, _ in cases():
        wanted, listed = [*keys, *others, -5, 10**13], keys.tolist()
        expected = [listed.index(v) if v in listed and v != -1 else -1 for v in wanted]
        assert find(keys, np.array(wanted)).tolist() == expected


def test_groups_sums_and_maxima():
    for keys, values, _ in cases():
        group = keys.clip(max=3)
        order, parts = group_rows(keys)
        rows = np.arange(len(keys)) if order is None else order
        assert {key: rows[part].tolist() for key, part in parts.items()} == {
            key: np.flatnonzero(keys == key).tolist() for key in keys.tolist()
        }
        own = [values[group == number] for number in range(4)]
        assert sum_by(group, 4).tolist() == [len(v) for v in own]
        assert sum_by(group, 4, values).tolist() == [v.sum() for v in own]
        assert max_by(group, 4, values, -9).tolist() == [v.max(initial=-9) for v in own]


@pytest.mark.parametrize("name", [None, "kineto/torch-partial-nccl-v100.json.gz"])
def test_the_size_of_a_block_changes_no_step(tmp_path, monkeypatch, name):
    path = real_trace(name) if name else tmp_path / "trace"
    if not name:
        write_nsys(build_schedule(Scenario(path="piecewise", steps=3, layers=3)), path)
    in_one_block = steps_of(path)
    monkeypatch.setattr(columns, "_BLOCK_ROWS", 7)
    assert steps_of(path) == in_one_block
