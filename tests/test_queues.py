"""How sentences are shared out, and the search as an accelerator would get it."""

import os
import subprocess
import sys
from unittest import mock

import hypothesis
import jax
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import strategies as st

from nmt_jax import Translator, hardware
from nmt_jax.decoding.queues import dealt
from nmt_jax.decoding.shapes import Limits, sort_into_shapes


@hypothesis.given(
    st.integers(0, 99),
    st.sampled_from([1, 2, 7, 100, 3000]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([hardware.CPU, hardware.ACCELERATOR]),
    st.integers(0, 600),
    st.booleans(),
)
def test_each_sentence_is_queued_once_and_devices_get_even_shares(
    seed, count, devices, kind, most, can_pack
):
    lengths = np.random.default_rng(seed).lognormal(3, 0.8, count).clip(1, 2048).astype(int)
    with mock.patch.object(hardware, "current", lambda: kind):
        shapes = sort_into_shapes(lengths, devices, 10**8, Limits(lambda width: most, 4, can_pack))
    queues = [x for shape, own in shapes.items() for x in dealt(own, lengths, shape, devices)]
    assert sorted(np.concatenate([x.batch.rows.pairs for x in queues])) == list(range(count))
    assert len({x.shape for x in queues}) <= kind.search_programs and queues[0].shape.is_widest
    for queue in queues:
        shape, rows = queue.shape, queue.places // queue.shape.per_row
        assert len(set(queue.places)) == len(queue.batch.rows.pairs)
        assert np.bincount(rows, lengths[queue.batch.rows.pairs]).max(initial=0) <= shape.width
        assert 1 <= shape.group_rows * shape.per_row <= shape.slots <= max(1, most)
        shares = np.bincount(np.unique(rows) * devices // queue.batch.size, minlength=devices)
        assert np.ptp(shares) <= 1


def test_packed_sentences_share_one_shape_unless_a_few_are_far_longer():
    lengths = np.random.default_rng(0).integers(5, 45, 2000)
    limits = Limits(lambda width: 2048 // width, 4, can_pack=True)
    assert [x.width for x in sort_into_shapes(lengths, 1, 10**7, limits)] == [48]
    shapes = sort_into_shapes(np.append(lengths, 500), 1, 10**7, limits)
    assert [(x.width, len(own)) for x, own in shapes.items()] == [(512, 1), (48, 2000)]


@pytest.mark.parametrize("devices", [1, 8])
def test_an_accelerators_rows_are_kept_busy_by_two_programs_at_most(shared, devices):
    flags = os.environ["XLA_FLAGS"].replace("count=2", f"count={devices}")
    command = sys.executable, "-m", "benchmarks.simulation", shared / "data"
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"XLA_FLAGS": flags})
    useful, programs = map(float, output.split())
    assert 0.8 <= useful <= 1 and 1 <= programs <= 2


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_program_has_one_decoder_in_bfloat16(trained, platform, monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    translator, texts = Translator.load(trained), []

    def lower(shared, batch):
        def program(weights, shared, batch):
            return translator.searcher._search_queue(weights, shared, batch)

        traced = jax.jit(program).trace(translator._models._weights, shared, batch)
        texts.append(traced.lower(lowering_platforms=(platform,)).as_text())
        raise InterruptedError

    monkeypatch.setattr(translator.searcher, "_search", lower)
    with pytest.raises(InterruptedError):
        translator.translate(["A dog."] * 40)
    products = [line for line in texts[0].splitlines() if "dot_general" in line]
    size = translator.tokenizers.target.size
    assert len([line for line in products if line.endswith(f"x{size}xf32>")]) == 1
    assert all(line.count("xbf16>") >= 2 for line in products)
    assert texts[0].count("stablehlo.while") == 2  # Refilling, and the search within it.
