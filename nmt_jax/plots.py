"""Pictures: attention by layer and head, and the learning curve."""

import itertools
import logging
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager, ft2font
from matplotlib.figure import Figure

from nmt_jax import storage
from nmt_jax.errors import UserError

log = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")
_INCHES_PER_TOKEN = 0.2
_MOST_LABELS, _MOST_INCHES = 8000, 100


def fonts_for(text: str) -> list[str]:
    """Font families that together can draw `text`. Characters that none has are reported."""
    missing, families = {c for c in text if c.isprintable()}, []
    # The system is searched afresh, as Matplotlib's own list lacks fonts installed since it ran.
    installed = sorted(font_manager.findSystemFonts(), key=lambda p: ("Regular" not in p, p))
    for path in (font_manager.findfont("DejaVu Sans"), *installed):
        try:
            font = ft2font.FT2Font(path)
            if drawn := {c for c in missing if font.scalable and font.get_char_index(ord(c))}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= drawn
        except (OSError, RuntimeError):  # Not every file in a font folder is a usable font.
            continue
        if not missing:
            return families
    cjk = any(
        unicodedata.name(c, "").startswith(("CJK", "HIRA", "KATA", "HANGUL")) for c in missing
    )
    name, package = ("Noto Sans CJK", "fonts-noto-cjk") if cjk else ("Noto", "fonts-noto-core")
    log.warning(
        "No installed font has %s, so they are drawn as boxes. Install %s: `apt install %s`, or "
        "from https://fonts.google.com/noto.",
        " ".join(sorted(missing)[:5]),
        name,
        package,
    )
    return families


def attention_figure(
    weights: np.ndarray,
    queries: Sequence[str],
    keys: Sequence[str],
    layer_names: Sequence[str],
    head_names: Sequence[str],
) -> Figure:
    """For weights [layers, heads, queries, keys]: a row of maps for each layer."""
    layers, heads = weights.shape[:2]
    size = (
        heads * (len(keys) * _INCHES_PER_TOKEN + 0.2) + 2,
        layers * (len(queries) * _INCHES_PER_TOKEN + 0.4) + 1,
    )
    if max(size) > _MOST_INCHES or layers * len(queries) + heads * len(keys) > _MOST_LABELS:
        raise UserError(
            f"The picture would be over {_MOST_INCHES} inches. Choose --layer or --head."
        )
    style: Any = {"fontfamily": fonts_for("".join([*queries, *keys])), "parse_math": False}
    figure = Figure(size, layout="compressed")
    grid = figure.subplots(layers, heads, squeeze=False)
    for (layer, head), axes in np.ndenumerate(grid):
        image = axes.imshow(weights[layer, head], cmap="Blues", vmin=0, vmax=1)
        axes.set_title(f"{layer_names[layer]}, {head_names[head]}", fontsize=9)
        across, down = keys if layer == layers - 1 else [], queries if head == 0 else []
        upright = [
            all(unicodedata.east_asian_width(c) in "WF" for c in x.lstrip("▁")) for x in across
        ]
        # Chinese and Japanese are written downwards. Other scripts are turned on their side.
        across = ["\n".join(x) if up else x for x, up in zip(across, upright, strict=True)]
        axes.set_xticks(range(len(across)), across, **style)
        for label, up in zip(axes.get_xticklabels(), upright, strict=True):
            label.set_rotation(0 if up else 90)
        axes.set_yticks(range(len(down)), down, **style)
    figure.colorbar(image, ax=grid, shrink=min(1, 3 / size[1]), label="attention weight")
    return figure


def learning_curves(runs: Mapping[str, Sequence[dict[str, float]]]) -> Figure:
    """Of each run's records, with a curve for each of its validation sets."""
    figure = Figure((9, 3.5), layout="constrained")
    loss, bleu = figure.subplots(1, 2, sharex=True)
    colours = (f"C{n}" for n in itertools.count())
    labels = {}
    for run, records in runs.items():
        keys = [key for record in records for key in record if key.startswith("valid_bleu/")]
        sets = dict.fromkeys(key.removeprefix("valid_bleu") for key in keys) or {"": None}
        curves = [("training", [(loss, "loss")], "-")] + [
            (x[1:] or "validation", [(loss, f"valid_loss{x}"), (bleu, f"valid_bleu{x}")], "o-")
            for x in sets
        ]
        for (name, places, style), colour in zip(curves, colours, strict=False):
            for axes, key in places:
                points = [(record["step"], record[key]) for record in records if key in record]
                (line,) = axes.plot(*np.reshape(points, (-1, 2)).T, style, color=colour)
            labels[line] = f"{run}: {name}" if len(runs) > 1 else name
    loss.set(xlabel="updates", ylabel="loss per token")
    bleu.set(xlabel="updates", ylabel="validation BLEU")
    fonts = {"family": fonts_for("".join(labels.values())), "size": 9}
    legend = figure.legend(
        list(labels), list(labels.values()), loc="outside right upper", prop=fonts
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def save(figure: Figure, path: str) -> None:
    with storage.replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # `fonts_for` has said so.
        figure.savefig(file, format=path.rpartition(".")[2].lower(), dpi=120, bbox_inches="tight")
