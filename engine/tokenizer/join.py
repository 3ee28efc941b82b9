"""Heuristics for continuing a text: whether a space comes next, and what closes the phrase."""

import re

_LINE = 4096  # characters of the last line that are read
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese. Korean has spaces.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff01-\uff9f"
    "\U00020000-\U0003ffff]"
)
_PHRASE_ENDS = (*"\n\r.,;:!?",)
_UNSPACED_PHRASE_ENDS = (*"\u3001\u3002\uff0c\uff1b\uff1a\uff01\uff1f",)
_PAIRS = dict(
    zip(
        "([{\"'`\u201c\u2018\u201e\u00ab\u300c\u300e\u300a\u3010\uff08",
        ")]}\"'`\u201d\u2019\u201c\u00bb\u300d\u300f\u300b\u3011\uff09",
        strict=True,
    )
)
_DELIMITER = re.compile(rf"\\.|[{re.escape(''.join([*_PAIRS, *_PAIRS.values()]))}]")
# Marks that open nothing, as in 5", dogs', '90s and :(. Python's f"…" does.
_STRAY = re.compile(r"""(?<=[\w.!?])(?<!\b[rfb])(?<![\u0e00-\U0003ffff])["']|'\d0s|(?<=[:;])\(""")
_OPEN_TAG = re.compile(r"<[^\W\d][\w:.-]*(?<!\d)( [^<>]*)?(?<!/)>\s*$|<h[1-6]>\s*$")
_SENTENCE_END = re.compile(r"[.!?]\s")
_TAKES_NO_SPACE = re.compile(
    r"""( [\s@¿¡\\] | </?
    | <(?!/([abisu]|em|strong|code|span|sub|sup)>)[/|]?\w[\w:|-]*(\s[^<>]*)?/?>  # a tag
    | \S[-_/=](?<![-=!<>]{2}) | :: | \s[$\#€£]        # within a word, a path or code
    | (=\s*|\w[(\[])[a-z_][\w.]*(\([^()]*\))?\.       # an attribute
    | (^|\s)([cdjlmn]|qu)['\u2019]                    # an elision
    | (^|\s)(\*\*|__)                                 # Markdown's emphasis
    )$""",
    re.VERBOSE,
)
_BORROWED_WORD = re.compile(r"[A-Za-z] \w{1,4}$")  # as in "He is from 北京"
_ATTACHED = re.compile(r"\s|([.,;:!?)\]}]|\.\.\.|['\u2019]s)(\s|$)")


def takes_space(text: str) -> bool:
    """Whether a space would stand between `text` and a word."""
    line = _last_line(text)
    if not line or _TAKES_NO_SPACE.search(line[-128:]) or _ends_in_variable(text[-_LINE:]):
        return False
    if _UNSPACED.match(line[-1]):
        return _BORROWED_WORD.search(line[-8:]) is not None
    opened = _open_delimiters(line)
    return not opened or opened[-1] < len(line) - 1


def attaches(text: str) -> bool:
    """Whether `text` needs no space after a word: it starts with white space or punctuation."""
    return not text[:1].isalnum() and _ATTACHED.match(text) is not None


def awaited_closer(text: str) -> str | None:
    """Returns what closes the innermost tag, bracket or quote left open on the last line."""
    if _OPEN_TAG.search(text[-128:]):
        return "</"
    opened = _open_delimiters(line := _last_line(text))
    is_near = opened and not _SENTENCE_END.search(line, opened[-1])  # An older one may not close.
    return _PAIRS[line[opened[-1]]] if is_near else None


def phrase_ends(text: str) -> tuple[str, ...]:
    """Returns the punctuation marks that may end a phrase that follows `text`."""
    return _PHRASE_ENDS + _UNSPACED_PHRASE_ENDS * bool(_UNSPACED.search(text[-128:]))


def _last_line(text: str) -> str:
    return text[-_LINE:].rpartition("\n")[2]


def _ends_in_variable(text: str) -> bool:
    """Whether `text` ends in a variable's name and a dot, such as "os.".

    Only the earlier text can tell that from the end of a sentence.
    """
    if not (found := re.search(r"\b([A-Za-z_]\w*)(\.\w+)*\.$", text[-64:])):
        return False
    name, before = found[1], text[: -len(found[0])]
    defined = (
        rf"(?m)^ *(import [\w., ]*\b{name}\b|{name} = |def \w+\({name}\b)|\b{name}\.[a-z_]\w+[(\[]"
    )
    return name in before and re.search(defined, before) is not None


def _open_delimiters(line: str) -> list[int]:
    """Returns the positions of the brackets and quotation marks that are still open."""
    opened: list[int] = []
    for found in _DELIMITER.finditer(line):
        mark, before = found[0], line[found.start() - 1 : found.start()]
        if mark in "'\u2019" and before.isalnum() and line[found.end() :][:1].isalnum():
            continue  # an apostrophe
        awaited = [_PAIRS[line[at]] for at in opened[-8:]]
        if mark in awaited:
            del opened[-1 - awaited[::-1].index(mark) :]
        elif mark in _PAIRS and not _STRAY.match(line, found.start()):
            opened.append(found.start())
    return opened
