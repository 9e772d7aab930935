"""Small random models, written by `transformers` in the layouts that are published."""

import io
import json

import safetensors.torch
import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

_BART = {"d_model": 16, "init_std": 0.3, "scale_embedding": True} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
}
_T5 = {"d_model": 16, "d_kv": 6, "num_heads": 2, "d_ff": 24, "num_layers": 2}
# As in Flan-T5 small, the heads do not divide the width.
_GATED = _T5 | {"num_heads": 3, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"}


def _pieces(path, lines, **options):
    model = io.BytesIO()
    options |= {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, **options
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return processor.id_to_piece(list(range(len(processor))))


def _edit(path, **changes):
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: x for name, x in edited.items() if x is not None}))


def _save(folder, config, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for weight in [*model.parameters(), *model.buffers(recurse=False)]:
            weight += 0.2 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, **options)


def _untie(folder, input_table):
    """`transformers` 5 ties every T5 that it builds, unlike the published ones since 1.1."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    table = tensors.pop("shared.weight")
    tensors |= {input_table: table, "lm_head.weight": 0.3 * torch.randn_like(table)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _edit(folder / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)


def t5(folder, lines):
    _pieces(folder / "spiece.model", lines, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tasks = {
        f"translation_en_to_{code}": {"prefix": f"translate English to {name}: "}
        for code, name in (("de", "German"), ("fr", "French"))
    }
    config = transformers.T5Config(**_T5, vocab_size=len(tokenizer) + 28, decoder_start_token_id=0)
    _save(folder, config, max_shard_size="20KB")
    _edit(folder / "config.json", task_specific_params=tasks)


def mt5(folder, lines):
    """It has no `tokenizer.json`, and its weights are a PyTorch file."""
    pieces = _pieces(folder / "spiece.model", lines, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    (folder / "tokenizer_config.json").write_text('{"extra_ids": 0}')
    config = transformers.MT5Config(**_GATED, vocab_size=len(pieces) + 12)
    _save(folder, config)
    _untie(folder, "shared.weight")
    _edit(folder / "config.json", tokenizer_class="T5Tokenizer")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def madlad(folder, lines):
    """In bfloat16. Its decoder starts from the unknown token."""
    options = {"user_defined_symbols": ["<2de>", "<2fr>", "<2zh>", "<2zh_Hant>"], "pad_id": -1}
    pieces = _pieces(folder / "spiece.model", lines, **options)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0, pad_token="<s>")
    tokenizer.save_pretrained(folder)
    ids = {"decoder_start_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    _save(folder, transformers.T5Config(**_GATED, **ids, vocab_size=len(pieces)), torch.bfloat16)
    _untie(folder, "decoder.embed_tokens.weight")


def m2m100(folder, lines):
    pieces = _pieces(folder / "sentencepiece.bpe.model", lines, model_type="bpe")
    table = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces[3:])]
    (folder / "vocab.json").write_text(json.dumps({piece: id for id, piece in enumerate(table)}))
    transformers.M2M100Tokenizer.from_pretrained(folder).save_pretrained(folder)
    _save(folder, transformers.M2M100Config(**_BART, vocab_size=len(table) + 108))


def nllb(folder, lines, **options):
    _pieces(folder / "sentencepiece.bpe.model", lines, model_type="bpe")
    tokenizer = transformers.NllbTokenizer.from_pretrained(folder, **options)
    tokenizer.add_special_tokens({"extra_special_tokens": FAIRSEQ_LANGUAGE_CODES})
    tokenizer.save_pretrained(folder)
    _save(folder, transformers.M2M100Config(**_BART, vocab_size=len(tokenizer) + 2))
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")


def older_nllb(folder, lines):
    """With its tag after the source, and only `tokenizer.json`."""
    nllb(folder, lines, legacy_behaviour=True)
    (folder / "sentencepiece.bpe.model").unlink()


def mbart50(folder, lines):
    _pieces(folder / "sentencepiece.bpe.model", lines)
    tokenizer = transformers.MBart50Tokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    config = transformers.MBartConfig(
        **_BART, vocab_size=len(tokenizer), decoder_start_token_id=2, max_position_embeddings=300
    )
    _save(folder, config, torch.float16)


# How `transformers` is told to go from English to German: a prefix, or the two languages' codes.
FAMILIES = {
    t5: "translate English to German: ",
    mt5: "",
    madlad: "<2de> ",
    m2m100: ("en", "de"),
    nllb: ("eng_Latn", "deu_Latn"),
    older_nllb: ("eng_Latn", "deu_Latn"),
    mbart50: ("en_XX", "de_DE"),
}
