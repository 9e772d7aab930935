"""The built-in corpus: English and German sentences from a small seeded grammar.

Translating it takes agreement (gender, case and number) and reordering (the verb comes second in a
main clause, and last in a subordinate one or as a participle). It says nothing about real quality.
"""

import random
from typing import NamedTuple

SIZES = {"test": 200, "valid": 100, "train": 6000}
MASCULINE, FEMININE, NEUTER, PLURAL = range(4)
NOMINATIVE, ACCUSATIVE, DATIVE = range(3)


class Noun(NamedTuple):
    english: str
    german: str
    german_plural: str
    gender: int


class Verb(NamedTuple):
    english: str
    english_participle: str
    german_stem: str
    german_participle: str


NOUNS = (
    Noun("dog", "Hund", "Hunde", MASCULINE),
    Noun("bird", "Vogel", "Vögel", MASCULINE),
    Noun("teacher", "Lehrer", "Lehrer", MASCULINE),
    Noun("king", "König", "Könige", MASCULINE),
    Noun("cat", "Katze", "Katzen", FEMININE),
    Noun("cow", "Kuh", "Kühe", FEMININE),
    Noun("duck", "Ente", "Enten", FEMININE),
    Noun("sister", "Schwester", "Schwestern", FEMININE),
    Noun("horse", "Pferd", "Pferde", NEUTER),
    Noun("girl", "Mädchen", "Mädchen", NEUTER),
    Noun("pig", "Schwein", "Schweine", NEUTER),
    Noun("camel", "Kamel", "Kamele", NEUTER),
)
VERBS = (
    Verb("hear", "heard", "hör", "gehört"),
    Verb("love", "loved", "lieb", "geliebt"),
    Verb("paint", "painted", "mal", "gemalt"),
    Verb("visit", "visited", "besuch", "besucht"),
    Verb("call", "called", "ruf", "gerufen"),
    Verb("need", "needed", "brauch", "gebraucht"),
)
ADJECTIVES = (
    ("small", "klein"),
    ("big", "groß"),
    ("young", "jung"),
    ("clever", "klug"),
    ("hungry", "hungrig"),
    ("pretty", "schön"),
)
ADVERBS = (("today", "heute"), ("sometimes", "manchmal"), ("perhaps", "vielleicht"))
CONJUNCTIONS = (("because", "weil"), ("although", "obwohl"), ("when", "wenn"))
# By case, then by gender.
DEFINITE = (("der", "die", "das", "die"), ("den", "die", "das", "die"), ("dem", "der", "dem"))
INDEFINITE = (("ein", "eine", "ein"), ("einen", "eine", "ein"), ("einem", "einer", "einem"))
DEFINITE_ENDINGS = (("e", "e", "e", "en"), ("en", "e", "e", "en"), ("en", "en", "en"))
INDEFINITE_ENDINGS = (("er", "e", "es"), ("en", "e", "es"), ("en", "en", "en"))


def _noun_phrase(rng: random.Random, case: int, plural: bool) -> tuple[str, str]:
    noun = rng.choice(NOUNS)
    gender = PLURAL if plural else noun.gender
    definite = plural or rng.random() < 0.5
    english = ["the" if definite else "a", noun.english + "s" * plural]
    article = (DEFINITE if definite else INDEFINITE)[case][gender]
    german = [article, noun.german_plural if plural else noun.german]
    if rng.random() < 0.35:
        adjective, stem = rng.choice(ADJECTIVES)
        english.insert(1, adjective)
        german.insert(
            1, stem + (DEFINITE_ENDINGS if definite else INDEFINITE_ENDINGS)[case][gender]
        )
    return " ".join(english), " ".join(german)


def _clause(rng: random.Random, finite_verb_at: int) -> tuple[str, str]:
    plural, verb = rng.random() < 0.3, rng.choice(VERBS)
    subject = _noun_phrase(rng, NOMINATIVE, plural)
    rest = [_noun_phrase(rng, ACCUSATIVE, rng.random() < 0.3)]
    if rng.random() < 0.15:
        companion = _noun_phrase(rng, DATIVE, plural=False)
        rest.append((f"with {companion[0]}", f"mit {companion[1]}"))
    german = [phrase for _, phrase in (subject, *rest)]
    if rng.random() < 0.35:
        english_verb = ("have " if plural else "has ") + verb.english_participle
        german.append(verb.german_participle)
        finite = "haben" if plural else "hat"
    else:
        english_verb = verb.english + "s" * (not plural)
        finite = verb.german_stem + ("en" if plural else "t")
    german.insert(finite_verb_at if finite_verb_at >= 0 else len(german), finite)
    return " ".join([subject[0], english_verb, *(phrase for phrase, _ in rest)]), " ".join(german)


def _sentence(rng: random.Random) -> tuple[str, str]:
    form = rng.random()
    english, german = _clause(rng, finite_verb_at=0 if form < 0.3 else 1)
    if form < 0.3:
        adverb = rng.choice(ADVERBS)
        english, german = f"{adverb[0]} {english}", f"{adverb[1]} {german}"
    elif form < 0.6:
        conjunction, reason = rng.choice(CONJUNCTIONS), _clause(rng, finite_verb_at=-1)
        english += f" {conjunction[0]} {reason[0]}"
        german += f", {conjunction[1]} {reason[1]}"
    return english[0].upper() + english[1:] + ".", german[0].upper() + german[1:] + "."


def corpus() -> dict[str, list[tuple[str, str]]]:
    """The pairs of each part. No English sentence occurs twice."""
    rng, translations = random.Random(0), dict[str, str]()
    while len(translations) < sum(SIZES.values()):
        translations.setdefault(*_sentence(rng))
    pairs = list(translations.items())
    rng.shuffle(pairs)
    return {part: [pairs.pop() for _ in range(size)] for part, size in SIZES.items()}


def files() -> dict[str, bytes]:
    """The corpus by names such as `train.en`."""
    return {
        f"{part}.{language}": "".join(line + "\n" for line in lines).encode()
        for part, pairs in corpus().items()
        for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True)
    }
