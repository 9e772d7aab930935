import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from nmt_jax import storage
from nmt_jax.arrays.packing import pack
from nmt_jax.arrays.sentences import Sentences
from nmt_jax.config import Config, build
from nmt_jax.data import synthetic
from nmt_jax.data.batches import Batches, Share, plan_buckets
from nmt_jax.data.buckets import packed_buckets
from nmt_jax.data.token_cache import TokenCache

RNN = {"model.decoder.kind": "conditional"}


def make_batches(folder, settings, sizes=(3000,), share=None):
    """Every token of a pair is the pair's number."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.gamma(4, 5, sum(sizes)), 2, 200)
    lengths[:3] = 150
    sides = [(lengths * rng.uniform(0.8, 1.2, len(lengths))).astype(np.uint16) for _ in range(2)]
    source, target = (Sentences(np.repeat(np.arange(len(x)), x), x) for x in sides)
    cache = TokenCache(source, target, list(sizes), [])
    config = build(Config, {"train.batch_tokens": 1024} | settings)
    buckets = plan_buckets(cache, config, storage.as_path(folder))
    return Batches(cache, buckets, config, share or Share())


def pairs_in(batch):
    source, target = (x.ids[x.real & (x.positions == 0)].tolist() for x in batch[:2])
    assert source == target
    return source


def epoch(batches, number):
    return [batches[number * batches.steps_per_epoch + i] for i in range(batches.steps_per_epoch)]


@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 24), st.integers(1, 32)), min_size=1, max_size=40),
    st.integers(1, 30),
)
@hypothesis.settings(max_examples=40)
def test_packing_places_each_pair_once_and_overflows_no_row(pairs, copies):
    lengths = np.array(pairs * copies).T
    rows = pack(np.arange(lengths.shape[1]), lengths, (24, 32))
    assert sorted(rows.pairs) == list(range(lengths.shape[1]))
    used = np.add.reduceat(lengths[:, rows.pairs], rows.starts[:-1], axis=1)
    assert (used <= [[24], [32]]).all()


@pytest.mark.parametrize(
    ("settings", "shapes", "fill"), [({}, 2, 0.9), (RNN | {"train.batch_tokens": 300}, 6, 0.7)]
)
def test_an_epoch_has_each_pair_once_in_few_full_shapes(tmp_path, settings, shapes, fill):
    batches = make_batches(tmp_path, settings)
    first, second = epoch(batches, 0), epoch(batches, 1)
    assert sorted(pair for batch in first for pair in pairs_in(batch)) == list(range(3000))
    assert pairs_in(first[0]) != pairs_in(second[0])
    assert len({batch.target.ids.shape for batch in first}) <= shapes
    assert max(side.ids.size for batch in first for side in batch[:2]) <= 1024
    assert np.mean([batch.target.real.mean() for batch in first]) > fill


def test_a_large_corpus_keeps_its_widest_rows_for_its_few_longest_pairs():
    targets = np.clip(np.random.default_rng(0).lognormal(3.4, 0.6, 60_000), 2, 256)
    lengths = np.stack([0.7 * targets, targets]).astype(np.uint16)
    buckets = packed_buckets(lengths, [60_000], 2048)
    rows = [bucket.rows[0] for bucket in buckets]
    assert np.array_equal(np.sort(np.concatenate([x.pairs for x in rows])), np.arange(60_000))
    room = [bucket.widths[1] * own.total for bucket, own in zip(buckets, rows, strict=True)]
    assert len(room) == 3 and room[-1] < 0.1 * sum(room) and targets.sum() > 0.9 * sum(room)


def test_a_batch_depends_only_on_the_seed_and_the_step(tmp_path):
    fresh, used = make_batches(tmp_path, {}), make_batches(tmp_path, {})
    epoch(used, 0)
    assert pairs_in(fresh[200]) == pairs_in(used[200])
    assert (fresh[200].seeds == used[200].seeds).all()
    assert pairs_in(fresh[200]) != pairs_in(make_batches(tmp_path, {"seed": 2})[200])


def test_hosts_and_devices_share_a_batch_and_no_two_rows_share_a_dropout_seed(tmp_path):
    whole = make_batches(tmp_path, {})
    parts = [make_batches(tmp_path, {}, share=Share(host, 3, 2))[7] for host in range(3)]
    assert [pair for part in parts for pair in pairs_in(part)] == pairs_in(whole[7])
    seeds = np.concatenate([part.seeds.ravel() for part in parts])
    assert (seeds[: whole[7].seeds.size] == whole[7].seeds.ravel()).all()
    assert len({*seeds, *whole[8].seeds.ravel()}) == len(seeds) + whole[8].seeds.size


def test_batches_by_sentences(tmp_path):
    batches = make_batches(tmp_path, {"train.batch_sentences": 10})
    sizes = collections.Counter(len(pairs_in(batch)) for batch in epoch(batches, 0))
    assert max(sizes) == sizes.most_common(1)[0][0] == 10


def test_corpora_are_mixed_by_weight_and_all_of_a_large_one_is_seen_in_time(tmp_path):
    files = {"data.train_source": "a,b", "data.train_target": "c,d"}
    batches = make_batches(tmp_path, files, sizes=(2700, 300))
    assert sum(pair >= 2700 for batch in epoch(batches, 0) for pair in pairs_in(batch)) == 300
    batches = make_batches(tmp_path, files | {"data.weights": "1,3"}, sizes=(2700, 300))
    seen = [pair for n in range(4) for batch in epoch(batches, n) for pair in pairs_in(batch)]
    assert np.mean(np.array(seen) >= 2700) == pytest.approx(0.75, abs=0.01)
    assert len(set(seen)) == 3000


def test_the_built_in_corpus_keeps_its_test_sentences_out_of_training():
    parts = synthetic.corpus()
    assert parts == synthetic.corpus()
    train = {source for source, _ in parts["train"]}
    assert train.isdisjoint(source for source, _ in parts["test"] + parts["valid"])
