import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging.codecs.builtin import CODECS
from tests.helpers import random

# Relative to a block's largest value.
ERRORS = {"fp16": 2**-10, "bf16": 2**-7, "int8": 1 / 127, "int4": 1 / 7, "int2": 1}
each_compression = pytest.mark.parametrize("name", CODECS)
wide_types = st.sampled_from([torch.float32, torch.float64])


def there_and_back(codec, values):
    encoded = codec.encode(values)
    assert len(encoded) == codec.nbytes(len(values), values.dtype)
    return codec.decode(encoded, len(values), values.dtype)


@each_compression
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=20),
    st.integers(1, 70),
    wide_types,
)
def test_any_finite_values_come_back_close_and_zeros_exactly(name, numbers, repeats, dtype):
    values = torch.tensor(numbers, dtype=dtype).repeat(repeats)
    decoded = there_and_back(CODECS[name], values)
    assert (decoded.double() - values).abs().max() <= 1.001 * ERRORS[name] * values.abs().max().item() + 1e-37
    assert decoded[values == 0].eq(0).all()


@each_compression
def test_an_outlier_spoils_only_its_own_block(name):
    values = random(4096, seed=0)
    values[0] = 1e9
    decoded = there_and_back(CODECS[name], values)
    assert (decoded - values)[512:].abs().max() < 3 * ERRORS[name]


@each_compression
@given(st.lists(st.floats(0, allow_infinity=False, width=32), min_size=1, max_size=300), wide_types)
def test_a_second_moment_is_zero_only_if_it_was(name, numbers, dtype):
    values = torch.tensor(numbers, dtype=dtype)
    decoded = there_and_back(CODECS[name].for_second_moments(), values)
    assert torch.equal(decoded > 0, values > 0) and decoded.isfinite().all() and decoded.min() >= 0


@each_compression
@given(st.integers(0, 1000))
def test_any_bytes_decode_and_never_to_a_negative_second_moment(name, seed):
    codec = CODECS[name].for_second_moments()
    noise = torch.randint(256, [codec.nbytes(300, torch.float32)], generator=torch.Generator().manual_seed(seed))
    assert not codec.decode(noise.to(torch.uint8), 300, torch.float32).lt(0).any()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_bits_lose_no_more_of_normal_values_than_the_best_four_levels(scale, dtype):
    values = scale * random(1 << 16, seed=0, dtype=dtype)
    error = (there_and_back(CODECS["int2"], values) - values).double() / scale
    assert 0.11 < error.square().mean() < 0.12  # Max (1960) gives 0.1175
    assert CODECS["int2"].nbytes(len(values), dtype) * 8 / len(values) == 2 + dtype.itemsize / 32


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(1, 600))
def test_two_bits_always_leave_less_than_they_were_given_so_that_feedback_settles(seed, power, count):
    values = random(count, seed=seed) ** power
    assert (there_and_back(CODECS["int2"], values) - values).norm() < 0.8 * values.norm()
