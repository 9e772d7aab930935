import dataclasses

import numpy as np
import pytest
import sentencepiece
from helpers import assert_close, must_run, random_model, refusal, run

from nmt_jax import Translator, storage
from nmt_jax.store.loading import load_model


def in_ctranslate2(model, output, *options):
    ctranslate2 = pytest.importorskip("ctranslate2")
    must_run("export", f"--model={model}", "--to=ctranslate2", f"--output={output}", *options)
    pieces = sentencepiece.SentencePieceProcessor(str(output / "source.model"))
    return ctranslate2.Translator(str(output), intra_threads=1), pieces


# On a CPU without VNNI, its int8 products are coarse enough to change a fifth of these lines.
@pytest.mark.parametrize(("quantization", "least"), [("float32", 1.0), ("int8", 0.6)])
def test_ctranslate2_gives_our_greedy_output(
    trained, translator, sources, tmp_path, quantization, least
):
    theirs, pieces = in_ctranslate2(trained, tmp_path, f"--quantization={quantization}")
    results = theirs.translate_batch(pieces.encode(sources, out_type=str), beam_size=1)
    texts = [pieces.decode(result.hypotheses[0]) for result in results]
    assert np.mean(np.array(texts) == translator.translate(sources, beam_size=1)) >= least


@pytest.mark.parametrize(
    "settings",
    [
        {"norm": "post", "decoder.activation": "swish", "encoder.scale_embeddings": False},
        {"encoder.positions": "learned", "decoder.positions": "sinusoidal_inclusive"}
        | {"tie_embeddings": False, "tie_softmax": False, "encoder.activation": "gelu"},
    ],
)
def test_ctranslate2_gives_our_log_probabilities(trained, sources, tmp_path, settings):
    own = load_model(trained)
    module, params = random_model(settings, own.tokenizers.target.size)
    model = dataclasses.replace(own, config=module.config, params=params)
    model.save(storage.as_path(tmp_path / "ours"))
    theirs, pieces = in_ctranslate2(tmp_path / "ours", tmp_path / "theirs")
    (result,) = theirs.score_batch(*([pieces.encode(x, out_type=str)] for x in sources[:2]))
    (score,) = Translator([model]).score(sources[:1], sources[1:2])
    assert_close(result.log_probs, score.token_log_probs, 1e-4)


def test_what_a_runtime_cannot_express_is_refused_with_the_reason(trained, trained_rnn, tmp_path):
    output = f"--output={tmp_path}/out"
    assert "a Transformer" in refusal(
        run("export", f"--model={trained_rnn}", "--to=ctranslate2", output)
    )
    own = load_model(trained)
    module, params = random_model({"encoder.gated": True}, own.tokenizers.target.size)
    dataclasses.replace(own, config=module.config, params=params).save(storage.as_path(tmp_path))
    message = refusal(run("export", f"--model={tmp_path}", "--to=huggingface", output))
    assert "it needs model.encoder.gated=false" in message
    assert not (tmp_path / "out").exists()
