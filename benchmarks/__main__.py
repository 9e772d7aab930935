"""python -m benchmarks [SUITE ...]"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.bench import ROOT, Bench

SPEED_SUITES = "training", "decoding", "fine_tuning", "features", "scale", "serving"
SUITES = *SPEED_SUITES, "real_text", "quality", "accelerator"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times nmt-jax and peers.")
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(SUITES)}; default: all but the last three",
    )
    add("--only", default="", help="only the rows whose name contains this")
    add("--peers", type=Path, help="an environment; default: `make peers`'s, or else this one")
    add("--model", type=Path, help="a trained Multi30k Transformer; default: train one")
    add("--scratch", type=Path, help="keeps corpora and models between runs; default: temporary")
    flags = parser.parse_args()
    if unknown := set(flags.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    data = Path(os.environ.get("NMT_JAX_TEST_DATA", ROOT.parent / "shared")).resolve() / "data"
    if not data.is_dir():
        print(f"Skipped: there are no corpora in {data}. NMT_JAX_TEST_DATA names their folder.")
        return
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (flags.scratch or Path(temporary)).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        model = flags.model and flags.model.resolve()
        peers = (flags.peers or ROOT / ".venv-peers").resolve()
        python = peers / "bin/python" if flags.peers or peers.exists() else Path(sys.executable)
        bench = Bench(data, scratch, python, flags.only, model)
        print(f"{bench.device}, {os.cpu_count()} cores")
        for name in flags.suites or SPEED_SUITES:
            print(f"\n{name}", flush=True)
            # Only now, since an accelerator's image lacks what some other suites import.
            importlib.import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    main()
