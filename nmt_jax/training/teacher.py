"""A student's corpus: the sources, with a teacher's translations in place of their own."""

import dataclasses
import functools
import itertools
import logging
import re

from etils import epath

from nmt_jax import storage
from nmt_jax.config import Config
from nmt_jax.config.decode import language_options
from nmt_jax.data.corpus import Corpus, Row
from nmt_jax.decoding.requests import Request
from nmt_jax.decoding.translator import Translator
from nmt_jax.decoding.windows import MOST_LINES
from nmt_jax.errors import UserError
from nmt_jax.store.loading import load_model, weights_digest
from nmt_jax.text.characters import LINE_BREAK
from nmt_jax.text.lines import chunks, is_blank
from nmt_jax.text.subwords import LONGEST_TRAINING_TEXT

log = logging.getLogger(__name__)

_PREFIX = "taught-"


def taught(corpus: Corpus, config: Config, teacher: str, cache: epath.Path) -> Corpus:
    """`teacher` is the digest of its weights. Each finished chunk is kept, so the work resumes."""
    data = config.data
    reading = filter(None, [data.columns, data.both_directions])
    folder = cache / (_PREFIX + storage.digest([corpus.digests, teacher, data.languages, *reading]))
    for stale in set(cache.glob(_PREFIX + "*")) - {folder}:
        storage.remove_own(stale, re.compile(r"\d+(-\d+)?\.txt").fullmatch)

    @functools.cache
    def translator() -> Translator:
        if weights_digest(map(load_model, config.teacher)) != teacher:
            raise UserError("The teacher has changed since this run began. Use a new --workdir.")
        return Translator.load(config.teacher)

    targets, done = [folder / f"{index}.txt" for index in range(len(corpus.train))], 0
    for target, own in zip(targets, corpus.train, strict=True):
        if target.exists():
            continue
        parts = []
        for number, rows in enumerate(chunks(corpus.rows(own), MOST_LINES)):
            parts.append(part := target.with_name(f"{target.stem}-{number}.txt"))
            done += len(rows)
            if not part.exists():
                storage.write_bytes(part, _translated(rows, translator(), own.languages).encode())
                log.info("The teacher has translated %s lines.", f"{done:,}")
        with storage.replacing(target) as file:
            file.writelines(part.read_bytes() for part in parts)
        for part in parts:
            part.unlink()
    train = zip(corpus.train, targets, strict=True)
    return dataclasses.replace(
        corpus, train=[dataclasses.replace(x, taught=str(y)) for x, y in train]
    )


def _translated(rows: list[Row], teacher: Translator, languages: tuple[str, str]) -> str:
    """A pair that would not be trained on gets a blank line."""
    search = teacher.config(n_best=1, **language_options(languages))
    is_used = [not any(map(is_blank, x)) and len(x[0]) <= LONGEST_TRAINING_TEXT for x in rows]
    requests = [Request(row[0]) for row in itertools.compress(rows, is_used)]
    results = teacher.answer(requests, search)
    if results and all(result.error for result in results):
        raise UserError(f"The teacher cannot translate the corpus: {results[0].error}")
    texts = (LINE_BREAK.sub(" ", x.hypotheses[0].text) if x.hypotheses else "" for x in results)
    return "".join((next(texts) if used else "") + "\n" for used in is_used)
