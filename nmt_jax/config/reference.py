"""Prints docs/options.md from the options' declarations and the recipes."""

import dataclasses
import itertools
from typing import Any

from nmt_jax.config.options import Like, Option, all_options
from nmt_jax.config.recipes import RECIPES, TRANSFORMERS
from nmt_jax.config.run import Config

_INTRODUCTION = """\
# Options

<!-- Made by `python -m nmt_jax.config.reference > docs/options.md`. -->

Set an option with `--config.NAME=VALUE`. Lists are separated by commas. The `decode` options are
stored with the model as its defaults, and are also flags of `decode.py` and keyword arguments of
`Translator`'s methods.

A default below applies where neither you, the config file nor the [recipe](#recipes)
sets the option. "As `x`" means the nearest option of that name: in the same group, or in one around
it. So `model.dropout` sets every main dropout rate, and `model.decoder.dropout` only the decoder's.
"""


def _default(value: Any) -> str:
    if isinstance(value, Like):
        return value.wording or f"as `{value.name}`"
    if value in ("", ()):
        return ""
    return f"`{str(value).lower()}`"


def _meaning(option: Option) -> str:
    choices = ", ".join(f"`{choice}`" for choice in option.choices if choice)
    limit = f" At most {option.high:g}." if 1 < option.high < float("inf") else ""
    return option.help + (choices and f" From {choices}.") + limit


def reference() -> str:
    lines, described = [_INTRODUCTION, _recipes()], dict[tuple[Any, ...], str]()
    options = all_options(Config)
    names = sorted(options, key=lambda name: _group_order(name.rpartition(".")[0], options))
    for group, members in itertools.groupby(names, lambda name: name.rpartition(".")[0]):
        rows = {name.rpartition(".")[2]: options[name] for name in members}
        key = tuple(
            (name, dataclasses.replace(x, default=_default(x.default))) for name, x in rows.items()
        )
        lines += [f"## {group or 'Top level'}\n"]
        if (first := described.setdefault(key, group)) != group:
            lines += [f"The same options as `{first}`.\n"]
            continue
        lines += ["| Option | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{name}` | {_default(x.default)} | {_meaning(x)} |" for name, x in rows.items()
        ]
        lines += [""]
    return "\n".join(lines)


def _recipes() -> str:
    lines = [
        "## Recipes\n",
        "| Pairs from | Transformer | RNN | Pieces | Batch tokens | Dropout | R-Drop | Length |",
        "|---" * 8 + "|",
    ]
    for x in RECIPES:
        length = f"{x.epochs} epochs" if x.epochs else f"{x.steps:,} updates"
        sizes = f"{x.pairs:,} | {x.transformer} | {x.rnn} | {x.vocab_size:,} | {x.batch_tokens:,}"
        lines.append(f"| {sizes} | {x.dropout:g} | {x.r_drop:g} | {length} |")
    lines += [
        "\n| Transformer | Encoder and decoder layers | Width | Feed-forward | Heads |",
        "|---" * 5 + "|",
    ]
    for name, size in TRANSFORMERS.items():
        layers = f"{size['layers']} + {size.get('decoder.layers', size['layers'])}"
        rest = " | ".join(str(size[x]) for x in ("width", "feed_forward", "heads"))
        lines.append(f"| {name} | {layers} | {rest} |")
    return "\n".join(lines) + "\n"


def _group_order(group: str, options: dict[str, Option]) -> int:
    return [name.rpartition(".")[0] for name in options].index(group)


if __name__ == "__main__":
    print(reference(), end="")
