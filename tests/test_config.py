import pytest
from helpers import refusal, run

from nmt_jax import UserError
from nmt_jax.config import Config, ModelConfig, build, flatten, recipes
from nmt_jax.config.files import load_settings
from nmt_jax.config.options import distinctive_settings


def resolve(config="transformer", pairs=29_000, **settings):
    chosen = {name.replace("__", "."): value for name, value in settings.items()}
    return recipes.complete(load_settings(config) | chosen, recipes.recipe_for(pairs))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.train.max_step=3", "no option train.max_step. Did you mean train.max_steps?"),
        ("--config.learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("--config.model.cell=gur", "must be one of gru, lstm, layer_norm_lstm, not 'gur'"),
        ("--config.train.max_steps=many", "train.max_steps must be a whole number"),
        ("--config.model.dropout=1.5", "model.dropout must be at most 0.99"),
        ("--config.model.heads=7", "7 heads do not divide"),
        ("--config.data.valid_source=x", "both data.valid_source and data.valid_target"),
        ("--config.model.decoder.attention.kind=additive", "must be multi_head in a Transformer"),
        ("--config=transformer:bse", "Did you mean base?"),
        ("--config=rnn:base", "size is one of tiny, cgru, deep"),
        ("--config=nothing.py", "The shipped ones are"),
    ],
)
def test_a_bad_option_is_refused_before_the_corpus_is_read(tmp_path, argument, message):
    files = "--config.data.train_source=absent", "--config.data.train_target=absent"
    assert message in refusal(run("train", f"--workdir={tmp_path}", *files, argument))


def test_a_config_file_of_ones_own(tmp_path):
    path = tmp_path / "mine.py"
    lines = [
        "from nmt_jax.config.files import new_config",
        "def get_config():",
        "    config = new_config()",
        "    config.data.train_source = 'a.en'",
        "    config.optimizer.learning_rate = 1",
        "    config.train.max_steps = 5",
        "    return config",
    ]
    path.write_text("\n".join(lines))
    expected = {"data.train_source": ("a.en",), "optimizer.learning_rate": 1, "train.max_steps": 5}
    assert load_settings(str(path)) == expected
    for right, wrong in (("max_steps", "max_stepz"), ("optimizer", "optimiser")):
        path.write_text("\n".join(lines).replace(right, wrong))
        with pytest.raises(UserError, match=f"no option {wrong} there. Did you mean {right}"):
            load_settings(str(path))


def test_the_recipe_follows_the_corpus_and_the_user_always_wins():
    assert [resolve(pairs=n).size for n in (50, 29_000, 400_000, 5_000_000)] == [
        "tiny",
        "tiny",
        "small",
        "base",
    ]
    config = resolve(pairs=5_000_000, model__width=256, train__max_epochs=2, model__dropout=0.4)
    assert (config.model.decoder.attention.size, config.model.encoder.dropout) == (256, 0.4)
    assert (config.train.max_epochs, config.train.max_steps) == (2, 0)
    assert resolve("transformer:big").model.width == 1024
    assert resolve("rnn:deep", model__layers=3).model.encoder.layers == 3


def test_the_rnn_presets_have_the_originals_sizes():
    cgru, deep = resolve("rnn:cgru").model, resolve("rnn:deep").model
    for model in (cgru, deep):
        sizes = model.encoder.cell.size, model.decoder.cell.size, model.decoder.attention.size
        assert (*sizes, model.encoder.width, model.decoder.readout_size) == (
            1024,
            1024,
            2048,
            512,
            512,
        )
    assert (cgru.encoder.layers, cgru.bridge.kind, cgru.tie_softmax) == (1, "zero", False)
    assert (deep.encoder.layers, deep.decoder.layers, deep.cell) == (4, 2, "layer_norm_lstm")


@pytest.mark.parametrize("name", ["transformer", "rnn:deep", "multi30k:best", "multi30k:rnn"])
def test_a_config_survives_being_stored(name):
    config = resolve(name)
    assert build(Config, flatten(config)) == config
    assert build(ModelConfig, distinctive_settings(config.model)) == config.model


def test_defaults_follow_the_optimiser_the_width_and_the_corpus():
    decays = {
        x: resolve(optimizer__name=x).optimizer.weight_decay for x in ("muon", "sgd", "adadelta")
    }
    assert decays == {"muon": 0.1, "sgd": 0, "adadelta": 0}
    assert resolve(model__width=512).model.decoder.feed_forward == 1024
    assert resolve(model__width=512, model__feed_forward=300).model.decoder.feed_forward == 300
    tuned = [
        recipes.complete({"init_from": "x"}, recipes.recipe_for(n), {}) for n in (29_000, 10**6)
    ]
    assert [config.train.batch_tokens for config in tuned] == [1024, 16_384]
