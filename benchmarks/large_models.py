"""Writes a Hugging Face folder of a large model's shape. It runs in the peers' environment.

    python benchmarks/large_models.py NLLB-600M|3B FOLDER

The weights are random, and the tokenizer has only letters.
"""

import string
import sys
from typing import Any

import torch
import transformers

_LETTERS = "▁" + string.ascii_letters + string.digits + ".,"
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def main(shape: str, folder: str) -> None:
    config: Any
    if shape == "3B":  # MADLAD-400's.
        sizes: Any = {"d_model": 1024, "d_ff": 8192, "d_kv": 128, "num_heads": 16, "num_layers": 32}
        config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", vocab_size=256_000)
        pieces = ["<pad>", "</s>", "<unk>", "<2de>", "<2fr>", *_LETTERS]
        transformers.T5Tokenizer([(x, -1.0) for x in pieces], extra_ids=0).save_pretrained(folder)
    else:
        config = transformers.M2M100Config(vocab_size=256_206)
        ids = {piece: id for id, piece in enumerate([*_SPECIAL, *_LETTERS])}
        tags = ["eng_Latn", "deu_Latn", "fra_Latn"]
        transformers.NllbTokenizer(ids, [], extra_special_tokens=tags).save_pretrained(folder)
    with torch.device("meta"):
        dtype = torch.bfloat16 if shape == "3B" else torch.float32
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu")
    if shape != "3B":  # MADLAD-400 has an output table of its own.
        model.tie_weights()
    else:
        model.encoder.embed_tokens = model.decoder.embed_tokens = model.shared
    noise = torch.randn(1 << 20) * 0.02
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_((noise := noise.roll(1))[: len(part)])
    model.save_pretrained(folder, max_shard_size="1GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
