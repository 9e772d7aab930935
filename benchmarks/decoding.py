"""Decoding on a CPU: the exact search, `--fast`, a student, and whole processes."""

from benchmarks.bench import NMT_JAX, Bench, repeated, seconds_for
from benchmarks.comparison import Case, Comparison, Engine
from benchmarks.models import untrained
from nmt_jax.store.loading import load_model

_FIXED_LENGTH = 32
_PROMPT = "translate English to German: "


def _of_fixed_length(bench: Bench) -> list[str]:
    pieces = bench.wmt_pieces
    sources = [ids for ids in pieces.encode(bench.wmt["en"]) if len(ids) >= _FIXED_LENGTH]
    return [pieces.decode(ids[: _FIXED_LENGTH - 1]) for ids in sources[:64]]


def _captions(bench: Bench, name: str, beam: int) -> Comparison:
    sources, references = (
        bench.text(f"multi30k/tok/test_2016_flickr.lc.norm.tok.{side}.gz") for side in ("en", "de")
    )
    return Comparison(bench, name, bench.multi30k_model, sources, beam, references=references)


def _news(bench: Bench, name: str, beam: int, every: int) -> Comparison:
    if not load_model(bench.t5).shortlist:
        files = "wmt-sample/train.{}.gz", "news/newstest2016.{}.gz"
        source, target = (
            ",".join(str(bench.data / x.format(y)) for x in files) for y in ("en", "de")
        )
        corpus = f"--source={source}", f"--target={target}", "--target_language=de"
        seconds_for(*NMT_JAX, "shortlist", f"--model={bench.t5}", *corpus)
    lines, references = (bench.text(f"news/newstest2017.{x}.gz")[::every] for x in ("en", "de"))
    return Comparison(bench, name, bench.t5, lines, beam, 0, _PROMPT, 1, references)


def _student(bench: Bench, row: str) -> None:
    corpus, teacher = f"--config.data.dir={bench.data}/multi30k", bench.multi30k_model
    student = bench.scratch / "student"
    if not (student / "model/weights.npz").exists():
        bench.trained("student", "--config=multi30k:student", corpus, f"--config.teacher={teacher}")
    fast, slow = Engine("nmt_jax", student, "fast"), Engine("nmt_jax", teacher, "teacher", beam=5)
    _captions(bench, row, 1).compare(row, fast, [slow], [Case("a file", 1000, [0])])


def run(bench: Bench) -> None:
    for search, beam in (("beam 4", 4), ("greedy", 1)):
        for kind in ("exact", "fast"):
            if bench.wants(f"{(name := f'tiny, captions, {search}')}, {kind}"):
                cases = [
                    Case("single sentences", 100, [1]),
                    Case("a file", 1000, [32, 16, 64, 128]),
                ]
                _captions(bench, name, beam).beside_ctranslate2(cases, kind == "fast")
            if bench.wants(f"{(name := f't5-small, news, {search}')}, {kind}"):
                news = _news(bench, name, beam, every=20 if beam > 1 else 10)
                cases = [
                    Case("single sentences", 6, [1]),
                    Case("a file", len(news.lines), [32, 16]),
                ]
                news.beside_ctranslate2(cases, kind == "fast")
    if bench.wants(name := "t5-small, news, generate"):
        news = _news(bench, name, 4, every=60)
        news.references = ()  # The peer's translations come in another order.
        news.beside_generate([Case("a file", len(news.lines), [16, 8])])
    if bench.wants(name := "base, 32 steps"):
        model = untrained(bench, "base", {"size": "base"}, bench.wmt_pieces)
        fixed = Comparison(bench, name, model, _of_fixed_length(bench), 4, _FIXED_LENGTH, passes=1)
        fixed.beside_ctranslate2([Case("single sentences", 3, [1]), Case("a file", 64, [32, 16])])
    if bench.wants(name := "student, greedy and fast"):
        _student(bench, name)
    if bench.wants("tiny, process"):
        for count in (1, 3000):
            lines = list(repeated(bench.captions, count))
            Comparison(bench, "tiny", bench.multi30k_model, lines).whole_process()
