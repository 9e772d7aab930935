"""NJUNMT's stored models against its own outputs, and its YAML files."""

import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import assert_close, corpus, flags, metrics, must_run, refusal, run, write_lines

from nmt_jax import UserError
from nmt_jax.config import recipes
from nmt_jax.config.files import load_settings
from nmt_jax.store.loading import load_model
from nmt_jax.training.schedule import learning_rate

CASES = [
    "toy_seq2seq",
    "toy_transformer",
    "cgru_baseline",
    "deep_lnlstm",
    "uni_passthrough_simple",
    "bilstm_finalstates_attention",
    "biuni1_outputs_cond_multihead",
    "bigru_passthrough_attention_multihead",
    "transformer_prenorm",
    "transformer_postnorm_bpe",
    "hybrid_transformer_enc_rnn_dec",
    "hybrid_rnn_enc_transformer_dec",
]
TOLERANCE = 2e-4


@pytest.fixture
def cases(shared):
    return shared / "reference/njunmt"


def imported(source, output, *options):
    must_run("import", source, f"--output={output}", *options)
    return output


def writable_copy(source, target, skip=()):
    target.mkdir()
    for path in source.iterdir():
        if path.name not in skip:
            shutil.copyfile(path, target / path.name)
    return target


def check_decodes(model, expected):
    sources = "".join(sentence["source"] + "\n" for sentence in expected["sentences"])
    for name, search in expected["decode_settings"].items():
        if search["legacy_finished_flags"]:
            continue
        records = must_run(
            *("decode", f"--model={model}", "--format=jsonl", "--min_length=0", "--as_is"),
            "--batch_size=6",
            *(f"--{option}={search['beam_size']}" for option in ("beam_size", "n_best")),
            f"--length_penalty={search['length_penalty']}",
            f"--max_length={search['maximum_labels_length']}",
            stdin=sources,
        ).records
        for record, sentence in zip(records, expected["sentences"], strict=True):
            beam = {}
            for hypothesis in sentence["decodes"][name]:
                beam.setdefault(hypothesis["text"], hypothesis)
            assert [hypothesis["text"] for hypothesis in record["hypotheses"]] == list(beam)
            for ours, theirs in zip(record["hypotheses"], beam.values(), strict=True):
                for key in ("score", "log_prob"):
                    assert ours[key] == pytest.approx(theirs[key], abs=TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_an_imported_model_gives_the_originals_numbers(cases, case, tmp_path):
    expected = json.loads((cases / case / "expected.json").read_bytes())
    model, sentences = imported(cases / case, tmp_path / "model"), expected["sentences"]
    files = [
        f"--{side}={write_lines(tmp_path / side, [sentence[side] for sentence in sentences])}"
        for side in ("source", "target")
    ]
    attention = expected["attention"]
    output = "--attention" if attention else "--format=jsonl"
    records = must_run("score", f"--model={model}", *files, output).records
    for record, sentence in zip(records, sentences, strict=True):
        assert record["token_log_probs"] == pytest.approx(
            sentence["token_log_probs"], abs=TOLERANCE
        )
    if attention:
        layers = np.array(records[attention["sentence"]]["attention"][0]["cross"])
        for ours, theirs in zip(layers, attention["matrices"].values(), strict=True):
            assert_close(ours, np.array(theirs, ndmin=3), TOLERANCE)
    check_decodes(model, expected)


def test_an_ensemble_gives_the_originals_numbers(cases, tmp_path):
    expected = json.loads((cases / "ensemble/expected.json").read_bytes())
    members = [imported(cases / "ensemble" / name, tmp_path / name) for name in expected["members"]]
    check_decodes(",".join(map(str, members)), expected)


@pytest.mark.parametrize("case", CASES[:2])
def test_a_tensorflow_checkpoint_imports_to_the_same_weights(cases, case, tmp_path):
    pytest.importorskip("tensorflow")
    folder = writable_copy(cases / case, tmp_path / "original", skip=["weights.npz"])
    index = folder / "checkpoint"
    index.write_text(index.read_text().replace('"model', '"/elsewhere/model'))
    from_checkpoint = load_model(imported(folder, tmp_path / "a"))
    assert_close(from_checkpoint.params, load_model(imported(cases / case, tmp_path / "b")).params)


def test_moved_files_are_asked_for_and_wrong_ones_refused(cases, tmp_path):
    case = cases / "transformer_postnorm_bpe"
    folder = writable_copy(case, tmp_path / "original", skip=["vocab.trg", "codes.trg"])
    command = "import", folder, f"--output={tmp_path}/model", f"--target_bpe_codes={case}/codes.trg"
    assert "Give its path as --target_vocabulary" in refusal(run(*command))
    assert "do not fit" in refusal(run(*command, f"--target_vocabulary={case}/vocab.src"))
    must_run(*command, f"--target_vocabulary={case}/vocab.trg")
    assert "already exists" in refusal(run(*command))


def test_the_toy_config_trains_once_given_a_corpus(cases, tmp_path):
    folder = cases / "toy_seq2seq"
    source, target = (
        (folder / f"vocab.{x}").read_text("utf-8").split()[:40:2] for x in ("src", "trg")
    )
    rng = np.random.default_rng(0)
    sentences = [rng.integers(20, size=rng.integers(2, 6)) for _ in range(2000)]
    pairs = [
        tuple(" ".join(side[i] for i in ids) for side in (source, target)) for ids in sentences
    ]
    config = f"--config=njunmt:{folder}/model_configs.yml"
    result = must_run("train", config, f"--workdir={tmp_path}/run", *flags(corpus(tmp_path, pairs)))
    assert "model_dir is not used" in result.err
    first, *_, last = metrics(tmp_path / "run")
    assert last["step"] == 1000 and last["loss"] < first["loss"] / 2


CELL = {"rnn_cell": {"cell_class": "GRUCell", "cell_params": {"num_units": 8}}}


def from_yaml(folder, *documents):
    base = {"model_params": {"encoder.params": CELL, "decoder.params": CELL}}
    paths = [folder / f"{index}.yml" for index in range(len(documents) + 1)]
    for path, document in zip(paths, [base, *documents], strict=True):
        path.write_text(document if isinstance(document, str) else yaml.safe_dump(document))
    settings = load_settings("njunmt:" + ",".join(map(str, paths)))
    return recipes.complete(settings, recipes.RECIPES[0])


def test_yaml_files_merge_in_order_and_keep_probabilities_become_rates(tmp_path):
    second = "model_params: {decoder.params: {rnn_cell: {dropout_input_keep_prob: 0.8}}}"
    config = from_yaml(tmp_path, second, "optimizer_params: {optimizer.learning_rate: 5e-4}")
    encoder, decoder = config.model.encoder, config.model.decoder
    assert (encoder.cell.input_dropout, decoder.cell.input_dropout, decoder.cell.size) == (
        0,
        0.2,
        8,
    )
    assert (config.optimizer.learning_rate, config.optimizer.beta2) == (5e-4, 0.999)
    assert (config.train.batch_sentences, config.train.r_drop, decoder.hidden_dropout) == (80, 0, 0)


def test_the_noam_schedule_gives_the_originals_rates(tmp_path):
    decay = {"decay_type": "noam_decay", "dmodel": 512, "decay_steps": 4000}
    config = from_yaml(tmp_path, {"optimizer_params": {"optimizer.lr_decay": decay}})
    rates = [learning_rate(config, step, 10**6, []) for step in (1, 3999, 15999)]
    assert rates == pytest.approx([3.49386e-7, 6.98771e-4, 3.49386e-4], rel=1e-5)


def test_metrics_and_numbered_references(tmp_path):
    for name in ("dev.src", "dev.trg0", "dev.trg1", "dev.trg3"):
        (tmp_path / name).touch()
    config = from_yaml(
        tmp_path,
        """
        data: {train_features_file: a, train_labels_file: b,
               eval_features_file: dev.src, eval_labels_file: dev.trg}
        optimizer_params: {optimizer.lr_decay: {decay_type: loss_decay, patience: 30}}
        metrics:
          - {class: LossMetricSpec, params: {eval_steps: 100}}
          - {class: BleuMetricSpec, params: {batch_size: 4, beam_size: 3, char_level: true}}
        """,
    )
    assert [path[-8:] for path in config.data.valid_target] == ["dev.trg0", "dev.trg1"]
    assert (config.train.validate_every, config.schedule.patience, config.train.patience) == (
        1000,
        3,
        30,
    )
    assert (config.decode.beam_size, config.train.bleu_tokenizer) == (3, "zh")


def test_source_options_do_not_leak_to_the_target_of_a_new_model(tmp_path):
    model = from_yaml(
        tmp_path, {"model_params": {"modality.source.params": {"timing": "emb"}}}
    ).model
    assert (model.encoder.positions, model.decoder.positions) == ("learned", "none")


def test_options_with_no_meaning_are_named(tmp_path):
    path = tmp_path / "a.yml"
    options = {"optimizer.name": "LazyAdam", "optimizer.sync_replicas": 2}
    path.write_text(
        yaml.safe_dump({"model": "Transformer", "hooks": ["x"], "optimizer_params": options})
    )
    log = run("train", f"--config=njunmt:{path}", "--config.seed=1", f"--workdir={path}/x").err
    assert all(x in log for x in ("LazyAdam becomes Adam", "sync_replicas is not used", "hooks is"))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("train: {batch_sise: 3}", "no option train/batch_sise. Did you mean batch_size"),
        ("optimizer_params: {optimizer.name: Ftrl}", "must be one of Adam"),
        ("model_params: {encoder.class: 'print(1)'}", "must be one of Unidirectional"),
        ("model: !!python/object/apply:print [1]", "is not plain YAML"),
        ("train: 3", "train must be a map"),
    ],
)
def test_bad_yaml_is_refused(tmp_path, document, message):
    with pytest.raises(UserError, match=message):
        from_yaml(tmp_path, document)
