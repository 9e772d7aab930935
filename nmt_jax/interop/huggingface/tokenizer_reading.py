"""Reading the tokenizers of T5, M2M100, NLLB and mBART-50, with their languages.

A folder may have the SentencePiece model, `tokenizer.json`, or both. The first cuts the text where
it is there, and the second gives the ids.
"""

import base64
import json
import re
from typing import Any

from etils import epath

from nmt_jax.errors import UserError
from nmt_jax.interop.huggingface.family import Options
from nmt_jax.interop.huggingface.folder import optional_json
from nmt_jax.interop.huggingface.marian_tokenizer import special_tokens, token_text
from nmt_jax.text.extending import parsed
from nmt_jax.text.languages import Languages
from nmt_jax.text.published import PublishedPieces
from nmt_jax.text.subwords import read_sentencepieces

T5, M2M100, NLLB, MBART = "T5Tokenizer", "M2M100Tokenizer", "NllbTokenizer", "MBart50Tokenizer"
MODEL_FILES = dict.fromkeys((M2M100, NLLB, MBART), "sentencepiece.bpe.model") | {T5: "spiece.model"}
FAST_FILE, PROMPT = "tokenizer.json", "translate {source} to {target}:"
# In the order of their ids, which these tokenizers' own files do not give.
_M2M100_CODES = """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy
ga gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn
mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur
uz vi wo xh yi yo zh zu"""
_WMT21_CODES = "en ha is ja cs ru zh de"
_MBART_CODES = """ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ
ko_KR lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR
he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN
th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"""
_FAIRSEQ_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
_TAG = re.compile(r"__([\w-]+)__|([A-Za-z][\w-]*)")


def m2m100_tags(options: Options) -> list[str]:
    codes = _WMT21_CODES if options.get("language_codes") == "wmt21" else _M2M100_CODES
    return [f"__{code}__" for code in codes.split()]


def read(directory: epath.Path, origin: str, options: Options, rows: int) -> PublishedPieces:
    """`options` are the model's and the tokenizer's together."""
    path, fast = directory / MODEL_FILES[origin], optional_json(directory / FAST_FILE)
    if not (path.exists() or fast):
        raise UserError(f"{directory} has neither {path.name} nor {FAST_FILE}.")
    model = parsed(
        read_sentencepieces(path.read_bytes(), str(path)).model if path.exists() else b""
    )
    if fast:
        table, reserved = _fast_table(fast)
    else:
        table, reserved = _slow_table([x.piece for x in model.pieces], directory, origin, options)
    for id, token in options.get("added_tokens_decoder", {}).items():
        table[int(id)] = token["content"]
        reserved |= {token["content"]} if token.get("special") else set()
    unk, eos, pad = special_tokens(options)
    reserved |= {unk, eos, pad} | {x.piece for x in model.pieces if x.type == x.CONTROL}
    # NLLB's and mBART's files name a token or two that their tables have no row for.
    if beyond := [x for id, x in table.items() if id >= rows and x not in reserved]:
        raise UserError(f"{directory}: the model has no row for the token {beyond[0]!r}.")
    if fast:
        _complete(model, fast, unk, reserved)
    pieces = [table.get(id, f"<unused_row_{id}>") for id in range(rows)]
    if lacking := {unk, eos, pad} - set(pieces):
        raise UserError(f"{directory}: the vocabulary lacks {min(lacking)}.")
    start = options.get("decoder_start_token_id")
    return PublishedPieces(
        model.SerializeToString(),
        table=json.dumps(pieces).encode(),
        unk=pieces.index(unk),
        bos=pieces.index(pad if origin == T5 else eos) if start is None else start,
        eos=pieces.index(eos),
        pad=pieces.index(pad),
        reserved=json.dumps(
            [x for id, x in enumerate(pieces) if x in reserved or id not in table]
        ).encode(),
        origin=origin,
    )


def _fast_table(fast: Options) -> tuple[dict[int, str], set[str]]:
    vocabulary, added = fast["model"]["vocab"], fast.get("added_tokens", [])
    if isinstance(vocabulary, dict):
        table = {id: piece for piece, id in vocabulary.items()}
    else:
        table = {id: piece for id, (piece, _) in enumerate(vocabulary)}
    table |= {token["id"]: token["content"] for token in added}
    return table, {token["content"] for token in added if token["special"]}


def _slow_table(
    pieces: list[str], directory: epath.Path, origin: str, options: Options
) -> tuple[dict[int, str], set[str]]:
    """Each class numbers the SentencePiece model's pieces, and then its own tokens, by a rule."""
    table = dict(enumerate(_FAIRSEQ_SPECIALS + pieces[3:]))
    if origin == T5:
        count = options.get("extra_ids", 100)
        table, extra = dict(enumerate(pieces)), [f"<extra_id_{n}>" for n in range(count)][::-1]
    elif origin == M2M100:
        table = {id: x for x, id in json.loads((directory / "vocab.json").read_bytes()).items()}
        extra = m2m100_tags(options)
    elif origin == MBART:
        extra = [*_MBART_CODES.split(), "<mask>"]
    else:
        listed = options.get("additional_special_tokens") or options.get("extra_special_tokens")
        if not listed:
            raise UserError(f"{directory} lacks {FAST_FILE}, which has its language tags.")
        extra = [*map(token_text, listed), "<mask>"]
    reserved = {*extra, *_FAIRSEQ_SPECIALS} if origin != T5 else set(extra)
    return table | dict(enumerate(extra, len(table))), reserved


def _complete(model: Any, fast: Options, unk: str, reserved: set[str]) -> None:
    """Adds what only `tokenizer.json` has: a user's added tokens, or else everything."""
    kinds, vocabulary = model.SentencePiece, fast["model"]["vocab"]
    if isinstance(vocabulary, dict):  # BPE merges its pieces in the order of their ids.
        vocabulary = [(piece, -id) for piece, id in vocabulary.items()]
    if not model.pieces:
        is_bpe = "merges" in fast["model"]
        model.trainer_spec.model_type = (
            model.trainer_spec.BPE if is_bpe else model.trainer_spec.UNIGRAM
        )
        model.pieces.add(piece=unk, type=kinds.UNKNOWN)
        normalizer = fast.get("normalizer") or {}
        for step in normalizer.get("normalizers", [normalizer]):
            if rules := step.get("precompiled_charsmap"):
                model.normalizer_spec.precompiled_charsmap = base64.b64decode(rules)
    taken = reserved | {x.piece for x in model.pieces}
    for piece, score in vocabulary:
        if piece not in taken:
            model.pieces.add(piece=piece, score=score)
            taken.add(piece)
    for token in fast.get("added_tokens", []):
        if token["content"] not in taken:
            model.pieces.add(piece=token["content"], type=kinds.USER_DEFINED)


def languages(tokenizer: PublishedPieces, options: Options) -> Languages:
    if tokenizer.origin == T5:
        return _prompted(options) or Languages.tagged_in(tokenizer, "<2{target}>")
    tags = [tag for tag in map(_TAG.fullmatch, tokenizer.reserved_ids) if tag]
    codes = [tag[1] or tag[2] for tag in tags if not tag[0].startswith("madeupword")]
    if not codes:
        raise UserError(f"This model's {tokenizer.origin} has no language tags.")
    mark = "__" if any(tag[1] for tag in tags) else ""
    known, source, start = {x: x for x in codes}, mark + "{source}" + mark, mark + "{target}" + mark
    if options.get("legacy_behaviour"):
        return Languages(known, known, after=source, start=start)
    return Languages(known, known, before=source, start=start)


def _prompted(options: Options) -> Languages | None:
    """T5 lists its prompts among its tasks."""
    source, target = {}, {}
    for task, settings in (options.get("task_specific_params") or {}).items():
        codes = re.fullmatch(r"translation_(.+)_to_(.+)", task)
        names = re.fullmatch(r"translate (.+) to (.+): ?", settings.get("prefix", ""))
        if codes and names:
            source[codes[1]], target[codes[2]] = names.groups()
    return Languages(source, target, before=PROMPT) if target else None
