"""The search against slow and obvious versions of itself."""

import collections
import dataclasses
import functools
import itertools
from unittest import mock

import hypothesis
import jax
import numpy as np
import pytest
import sacrebleu
from helpers import random_model, tokens
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from nmt_jax import Translator, UserError, hardware
from nmt_jax.config import DecodeConfig, build
from nmt_jax.decoding import search, searcher
from nmt_jax.decoding.bayes_risk import pairwise_chrf
from nmt_jax.decoding.ensemble import Ensemble
from nmt_jax.decoding.top_k import log_sum_exp, top_k
from nmt_jax.models import products
from nmt_jax.models.listed_attention import Listing, Table, attend
from nmt_jax.models.search_weights import for_search
from nmt_jax.models.weights import by_path
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.words import Words

CGRU = {"encoder.kind": "stacked_bidirectional", "decoder.kind": "conditional"}
WORDS = Words(b"a\nb\n")  # With the three special tokens: five in all.
RIGHT_TO_LEFT = Words(WORDS.vocabulary, right_to_left=True)
KINDS = ["transformer", "cgru", "ensemble"]


def stored(settings, source=WORDS):
    model, params = random_model(settings | {"layers": 1}, vocab_size=WORDS.size)
    return StoredModel(model.config, build(DecodeConfig, {}), Tokenizers(source, WORDS), params)


@functools.cache
def untrained(kind):
    members = {"transformer": [{}], "cgru": [CGRU], "ensemble": [{}, CGRU]}[kind]
    return Translator([stored(settings) for settings in members])


def rescored(translator, hypotheses):
    pairs = [hypothesis.pieces[0] for hypothesis in hypotheses]
    return [x.sum() for x in translator.scorer.token_log_probs(pairs)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("alpha", [0.0, 1.0, -1.0])
def test_a_wide_beam_is_exhaustive_search(kind, alpha):
    translator, eos = untrained(kind), WORDS.special.eos
    source = WORDS.encode(["a b b"])[0]
    stems = [list(x) for n in range(4) for x in itertools.product(range(eos), repeat=n)]
    targets = [stem + [eos] * (len(stem) < 3) for stem in stems]
    log_probs = np.array(
        [x.sum() for x in translator.scorer.token_log_probs([(source, t) for t in targets])]
    )
    lengths = np.array([len(target) for target in targets])
    scores = log_probs / (lengths if alpha < 0 else ((5 + lengths) / 6) ** alpha)
    options = {"beam_size": 100, "n_best": 100, "max_length": 3, "min_length": 0}
    (found,) = translator.hypotheses(["a b b"], length_penalty=alpha, **options)
    assert [h.pieces[0][1] for h in found][:20] == [targets[i] for i in np.argsort(-scores)][:20]
    np.testing.assert_allclose([h.score for h in found], np.sort(scores)[::-1], atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_batched_equals_single_and_scores_equal_rescoring(kind):
    """Lengths vary, so slots are refilled at different times, and some end at their own limit."""
    translator, rng = untrained(kind), np.random.default_rng(0)
    lines = [" ".join(rng.choice(["a", "b"], rng.integers(1, 16))) for _ in range(40)]
    options = {"beam_size": 3, "n_best": 3, "length_penalty": 2.0}
    batched = translator.hypotheses(lines, batch_size=4, **options)
    single = [translator.hypotheses([line], **options)[0] for line in lines]
    assert [[h.text for h in x] for x in batched] == [[h.text for h in x] for x in single]
    flat = list(itertools.chain(*batched))
    assert len({len(h.pieces[0][1]) for h in flat}) > 3
    np.testing.assert_allclose([h.log_prob for h in flat], rescored(translator, flat), atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"decoder.positions": "relative"}])
def test_a_search_that_packs_and_lists_equals_one_that_pads_and_masks(settings, monkeypatch):
    lines = ["a " * n for n in range(1, 16)] * 3
    options = {"beam_size": 3, "n_best": 3, "batch_size": 8}

    def found(**device):
        monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, **device))
        results = Translator([stored(settings)]).hypotheses(lines, length_penalty=2.0, **options)
        return zip(*((h.pieces, h.log_prob) for h in itertools.chain(*results)), strict=True)

    listed, listed_scores = found(beams_masking_history=0, beams_listing_source=3)
    monkeypatch.setattr(search, "_MOST_BEAMS_WITH_OWN_TOP_K", 2)
    masked, masked_scores = found(beams_masking_history=3, beams_listing_source=0)
    assert listed == masked
    np.testing.assert_allclose(listed_scores, masked_scores, atol=1e-3)


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.integers(1, 3), st.sampled_from([3, 12, 16]), st.integers(1, 21))
def test_listed_attention_equals_a_softmax_over_the_listed_keys(heads, depth, length):
    rng, rows, beams = np.random.default_rng(length), 4, 2
    queries = 9 * rng.normal(size=(rows, heads, beams, depth)).astype("f")
    keys, values = (rng.normal(size=(rows, heads, 30, size)).astype("f") for size in (depth, 5))
    places, counts = rng.integers(0, 30, (rows, beams, length)), rng.integers(1, length + 1, rows)
    bias = rng.normal(size=(heads, 1, length)).astype("f")
    table = Table.of(keys.swapaxes(2, 3), values)
    contexts = attend(queries, table, Listing.of(places, counts, bias))
    for row, beam, head in np.ndindex(rows, beams, heads):
        own = row, head, places[row, beam, : counts[row]]
        weights = softmax(keys[own] @ queries[row, head, beam] + bias[head, 0, : counts[row]])
        actual = np.reshape(contexts, (rows, beams, heads, -1))[row, beam, head]
        np.testing.assert_allclose(actual, weights @ values[own], atol=1e-4)
    # Not even the last digit depends on the neighbours, of whom none now sees a key.
    alone = attend(queries, table, Listing.of(places, counts * (np.arange(rows) == 0), bias))
    assert (alone[0] == contexts[0]).all() and not alone[1:].any()


def test_packed_sources_give_what_single_ones_do_in_an_ensemble_that_reads_both_ways():
    members = [stored({}), stored({"encoder.positions": "relative"}, RIGHT_TO_LEFT)]
    translator, rng = Translator(members), np.random.default_rng(0)
    lines = [" ".join(rng.choice(["a", "b"], rng.integers(1, 8))) for _ in range(600)]
    with mock.patch.object(searcher, "search", wraps=searcher.search) as traced:
        packed = [x[0] for x in translator.hypotheses(lines, beam_size=1)]
    _, _, layout, sources, demands = traced.call_args.args
    assert layout.group_rows > 1 and len(demands.max_lengths) > len(sources.tokens[0].ids)
    single = [translator.hypotheses([line], beam_size=1)[0][0] for line in lines[::10]]
    assert [h.pieces for h in packed[::10]] == [h.pieces for h in single]
    np.testing.assert_allclose(
        [h.log_prob for h in packed], rescored(translator, packed), atol=1e-3
    )


def test_sentences_that_outgrow_a_narrow_shape_are_finished_in_the_widest(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, program_tokens=1))
    model, lines = stored({}), ["a " * n for n in range(1, 16)] * 3 + ["a " * 30]
    model.params["output_bias"][WORDS.special.eos] = -30
    translator = Translator([model])
    found = [x[0] for x in translator.hypotheses(lines, beam_size=3)]
    assert [len(h.pieces[0][1]) for h in found] == [2 * (len(x.split()) + 1) + 10 for x in lines]
    assert translator.searcher.steps["useful"] == sum(len(h.pieces[0][1]) for h in found)
    np.testing.assert_allclose([h.log_prob for h in found], rescored(translator, found), atol=1e-3)


@pytest.mark.parametrize("alpha", [0.0, 1.0, 1.5, -1.0])
def test_stopping_early_saves_steps_and_never_changes_the_best(translator, sources, alpha):
    found, steps = [], []
    for n_best in (1, 2):  # For two, every beam is finished.
        translator.searcher.steps.clear()
        found.append(
            [x[0] for x in translator.hypotheses(sources, length_penalty=alpha, n_best=n_best)]
        )
        steps.append(translator.searcher.steps["useful"])
    assert [h.pieces for h in found[0]] == [h.pieces for h in found[1]]
    assert steps[0] < steps[1]


@pytest.mark.parametrize("device", [hardware.CPU, hardware.ACCELERATOR])
def test_weights_arranged_for_search_compute_the_same(device, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_INPUTS", 8)
    monkeypatch.setattr(products, "_LEAST_OUTPUTS", 5)
    monkeypatch.setattr(hardware, "current", lambda: device)
    model = stored({})
    arranged = by_path(for_search(model.params))
    assert {"target_table", "decoder/self_attention_0/joined/kernel_transposed"} <= arranged.keys()
    ((best,),) = Translator([model], "float32").hypotheses(["a b b"], min_length=4)
    source, target = (tokens([[ids]], len(ids)) for ids in best.pieces[0])
    expected = Ensemble((model.module(),)).token_log_probs([model.params], [source], target)
    assert best.log_prob == pytest.approx(float(expected.sum()), abs=1e-4)


def test_an_ensemble_averages_probabilities_and_members_read_in_their_own_direction():
    members = [stored({}), stored(CGRU, RIGHT_TO_LEFT)]
    first, second, both = (
        np.array(Translator(models).score(["a a b"], ["b a"])[0].token_log_probs)
        for models in (members[:1], members[1:], members)
    )
    np.testing.assert_allclose(both, np.log((np.exp(first) + np.exp(second)) / 2), atol=1e-5)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("by_columns", [False, True])
def test_top_k_by_blocks_equals_top_k_with_ties_and_infinities(k, by_columns):
    x = np.random.default_rng(k).integers(0, 400, (25, 2, 1001)).astype(np.float32)
    x[0], x[1, :, 2:] = 1, -np.inf
    for ours, theirs in zip(
        jax.jit(top_k, static_argnums=(1, 2))(x, k, by_columns), jax.lax.top_k(x, k), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("by_columns", [False, True])
def test_log_sum_exp_by_blocks_equals_the_plain_one(by_columns):
    x = np.random.default_rng(0).normal(0, 300, (5, 1001)).astype(np.float32)
    x[0], x[1, 2:] = -np.inf, -np.inf
    np.testing.assert_allclose(log_sum_exp(x, by_columns), logsumexp(x, -1), rtol=1e-6)


def test_a_result_that_is_written_out_by_rows_stays_the_same():
    x = np.random.default_rng(0).normal(size=(9, 2, 1001)).astype(np.float32)
    assert products.lies_in_columns(x)
    np.testing.assert_array_equal(products.in_rows(x), x)


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_frequencies_match_the_probabilities(kind):
    translator, draws = untrained(kind), 6000
    options = {"method": "sample", "n_best": 50, "max_length": 2, "min_length": 0}
    samples = list(itertools.chain(*translator.hypotheses(["a b"] * (draws // 50), **options)))
    counts = collections.Counter(tuple(h.pieces[0][1]) for h in samples)
    distinct = list({tuple(h.pieces[0][1]): h for h in samples}.values())
    probs = np.exp(rescored(translator, distinct))
    errors = np.array([counts[tuple(h.pieces[0][1])] for h in distinct]) / draws - probs
    assert probs.sum() > 0.995
    assert (abs(errors) < 4 * np.sqrt(probs / draws) + 1 / draws).all()


@pytest.mark.parametrize("options", [{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.8}])
def test_sampling_options_reshape_the_probabilities(options):
    translator, source = untrained("transformer"), WORDS.encode(["a b"])[0]
    first = translator.scorer.token_log_probs([(source, [id]) for id in range(WORDS.size)])
    probs = np.exp(np.concatenate(first) / options.get("temperature", 1))
    likelier = probs[None] > probs[:, None]
    probs *= (likelier.sum(1) < options.get("top_k", 9)) & (
        likelier @ probs < options.get("top_p", 9)
    )
    fixed = {"method": "sample", "n_best": 50, "max_length": 2, "min_length": 0}
    samples = translator.hypotheses(["a b"] * 120, **fixed, **options)
    counts = np.bincount([h.pieces[0][1][0] for x in samples for h in x], minlength=WORDS.size)
    np.testing.assert_allclose(counts / counts.sum(), probs / probs.sum(), atol=0.025)
    assert not counts[probs == 0].any()


def test_samples_follow_the_seed_and_not_the_batch():
    sample = functools.partial(untrained("transformer").translate, ["a b"] * 30, method="sample")
    assert sample(seed=1) == sample(seed=1, batch_size=1) != sample(seed=2)
    assert len(set(sample(seed=1))) > 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_is_forced_and_scored(kind):
    translator, prefixes = untrained(kind), ["b b a b", "", "a"]
    found = [x[0] for x in translator.hypotheses(["a b"] * 3, prefixes)]
    assert all(h.text.startswith(prefix) for h, prefix in zip(found, prefixes, strict=True))
    assert found[1].text == translator.translate(["a b"] * 3)[1]
    np.testing.assert_allclose([h.log_prob for h in found], rescored(translator, found), atol=1e-4)
    with pytest.raises(UserError, match="prefix has 4 tokens"):
        translator.translate(["a"], prefixes[:1], max_length=3)


@hypothesis.given(st.lists(st.text("ab 你", max_size=12), min_size=1, max_size=4))
def test_pairwise_chrf_equals_sacrebleu(texts):
    expected = [[sacrebleu.sentence_chrf(a, [b]).score for b in texts] for a in texts]
    np.testing.assert_allclose(pairwise_chrf(texts), expected, atol=1e-4)


def test_minimum_bayes_risk_picks_the_sample_that_agrees_most():
    translator = untrained("transformer")
    samples = [h.text for h in translator.hypotheses(["a b"], method="sample", n_best=8)[0]]
    agreement = {
        a: np.mean([sacrebleu.sentence_chrf(a, [b]).score for b in samples]) for a in samples
    }
    ((best,),) = translator.hypotheses(["a b"], method="mbr", samples=8)
    assert best.score == pytest.approx(agreement[best.text]) == max(agreement.values())
