"""Layout and reduction, against the formula on whole tensors."""

import contextlib

import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging.protocol.wire.messages import Plan
from averaging.rounds.aggregators import Aggregator
from averaging.rounds.layout import Layout, Terms
from averaging.tensors import trees
from averaging.tensors.buffers import Buffer, BufferPool
from averaging.tensors.slots import FLOATS, Kind, Slot, pack_flags
from averaging.tensors.snapshot import Snapshot
from tests.helpers import random

MEMBERS = 3
tensor_kinds = st.tuples(
    st.sampled_from([0, 1, 3, 5_001, 40_000]),
    st.sampled_from(FLOATS),
    st.sampled_from([Kind.GRADIENT, Kind.STATISTIC]),
    st.tuples(*[st.booleans()] * MEMBERS),
)
amounts = st.tuples(*[st.sampled_from([0, 0.001, 1, 7])] * MEMBERS).filter(any)


@given(st.lists(tensor_kinds, max_size=6), amounts, amounts)
def test_chunks_cover_every_tensor_with_its_weighted_mean(kinds, weights, shares):
    values = [
        [random(size, seed=10 * index + rank, dtype=dtype) for rank in range(MEMBERS)]
        for index, (size, dtype, *_) in enumerate(kinds)
    ]
    slots = [
        [
            Slot(str(index), values[index][rank].shape, dtype, values[index][rank], has[rank], kind)
            for index, (_, dtype, kind, has) in enumerate(kinds)
        ]
        for rank in range(MEMBERS)
    ]
    snapshots = [Snapshot(own, BufferPool()) for own in slots]
    layout = Layout(slots[0], Terms(weights, [pack_flags([each.active for each in own]) for own in slots], shares))
    result, reducer = Buffer(layout.nbytes), Aggregator(layout, Plan(bytes(16), ()))
    for chunk in layout.chunks:
        assert shares[chunk.reducer] and chunk.nbytes <= layout.chunk_bytes
        contributions = {rank: snapshots[rank].read(chunk.pieces) for rank in chunk.scales}
        reducer.aggregate(chunk, contributions, result.tensor(chunk.start, chunk.dtype, chunk.shape))

    for index, (size, dtype, kind, has) in enumerate(kinds):
        total = sum(weights) if kind is Kind.GRADIENT else sum(w for w, flag in zip(weights, has, strict=True) if flag)
        assert (index in layout.offsets) == bool(any(has) and total)
        if index in layout.offsets:
            expected = sum(values[index][rank].double() * weights[rank] * has[rank] for rank in range(MEMBERS)) / total
            torch.testing.assert_close(result.tensor(layout.offsets[index], dtype, (size,)), expected.to(dtype))


leaves = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary()
)
nested = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves, inner), max_leaves=12
)


@given(nested)
def test_nested_values_survive_the_wire(value):
    assert trees.unpack(trees.pack(value)) == value


@given(nested, st.integers(0, 200), st.binary(max_size=6))
def test_damaged_values_are_read_or_refused(value, position, noise):
    packed = trees.pack(value)
    position %= len(packed)
    with contextlib.suppress(ValueError):
        assert not isinstance(trees.unpack(packed[:position] + noise + packed[position + 1 :]), torch.Tensor)
