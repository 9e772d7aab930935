"""Finding HTML and XLIFF tags in a line, and pairing them."""

import collections
import html.entities
import re
from collections.abc import Iterator

from nmt_jax.text.marks import Kind, Mark

_TAG = re.compile(
    r"""
    <(?P<closes>/?)(?P<name>[A-Za-z][\w:.-]*+|\d++)
        (?P<attributes>(?:\s++(?:[^\s<>"'/]|"[^"]*+"|'[^']*+'|/(?!>)){0,999}+){0,99}+)
        (?P<is_empty>/?)>
    | <!--(?:(?!<!--).)*?--> | <[!?][^<>]*+> | <\d[\d:.]++>
    """,
    re.VERBOSE | re.DOTALL,
)
ENTITY = re.compile(r"&(?:[A-Za-z][A-Za-z0-9]{1,31}|#\d{1,7}|#[xX][0-9A-Fa-f]{1,6});")
_UNTRANSLATED = re.compile(r"""(?i)\stranslate\s*=\s*["']?no\b|\sclass\s*=[^=]*\bnotranslate\b""")
BLOCKS = frozenset(
    """address article aside blockquote body button caption dd details dialog div dl dt fieldset
    figcaption figure footer form h1 h2 h3 h4 h5 h6 head header hr html legend li link main meta nav
    ol optgroup option p section select summary table tbody td tfoot th thead title tr ul""".split()  # noqa: SIM905
)
_INLINE = frozenset(
    "a b bx em ex font g i img input mrk s span strong sub sup u v wbr x".split()  # noqa: SIM905
)
VOID = frozenset(["br", "hr", "img", "input", "link", "meta", "wbr"])
# Elements whose contents are copied, and what each is to the sentence around it.
_COPIED = (
    dict.fromkeys(["code", "kbd", "samp", "var", "ph", "math"], Kind.WORD)
    | dict.fromkeys(["bpt", "ept", "it", "svg"], Kind.POINT)
    | dict.fromkeys(["pre", "script", "style", "textarea"], Kind.BREAK)
)


def find_tags(line: str) -> Iterator[Mark]:
    """In order. Something like `<file>`, which is no known tag and is never closed, is a word."""
    tags = list(_TAG.finditer(line))
    partners, index = _partners(tags), 0
    while index < len(tags):
        tag, partner, name = tags[index], partners.get(index), _name(tags[index])
        if partner is not None and partner > index and (kind := copied_as(name, tag["attributes"])):
            yield Mark(tag.start(), tags[partner].end(), kind)
            index = partner
        elif name in BLOCKS or name == "br":
            yield Mark(*tag.span(), Kind.BREAK)
        elif partner is not None:
            yield Mark(*tag.span(), Kind.OPEN if partner > index else Kind.CLOSE)
        else:
            is_tag = (
                not name or name in _INLINE or tag["is_empty"] or tag["closes"] or "=" in tag[0]
            )
            yield Mark(*tag.span(), Kind.POINT if is_tag else Kind.WORD)
        index += 1


def copied_as(name: str, attributes: str) -> Kind | None:
    """None if the element's contents are translated."""
    if name not in _COPIED and _UNTRANSLATED.search(attributes):
        return Kind.BREAK if name in BLOCKS else Kind.WORD
    return _COPIED.get(name)


def _name(tag: re.Match[str]) -> str:
    name = (tag["name"] or "").lower()
    return name.partition(".")[0] if name[1:2] == "." else name  # WebVTT has `<c.yellow>`.


def _partners(tags: list[re.Match[str]]) -> dict[int, int]:
    """Both ways. Of two pairs that cross, the one that closes first counts."""
    partners, unclosed, counts = dict[int, int](), list[int](), collections.Counter[str]()
    for index, tag in enumerate(tags):
        if not (name := _name(tag)) or tag["is_empty"] or name in VOID:
            continue
        if not tag["closes"]:
            unclosed.append(index)
            counts[name] += 1
        while tag["closes"] and counts[name]:
            counts[last := _name(tags[opening := unclosed.pop()])] -= 1
            if last == name:
                partners |= {opening: index, index: opening}
                break
    return partners


def character_of(entity: str) -> str:
    """Empty if only the document knows what it stands for."""
    return html.unescape(entity) if "#" in entity else html.entities.html5.get(entity[1:], "")


def escaped(text: str, bare_ampersands: bool = False) -> str:
    """With `bare_ampersands`, as in a menu's `&File`, only one that would start an entity is."""
    if bare_ampersands:
        text = ENTITY.sub(lambda entity: "&amp;" + entity[0][1:], text)
        return text.replace("<", "&lt;").replace(">", "&gt;")
    return html.escape(text, quote=False)
