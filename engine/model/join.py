"""How a text goes on: whether a space joins it to what follows, and what would close that."""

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
# After a word, as in 5" or dogs', a straight mark opens nothing. Python's f"…" does.
_STRAY_QUOTE = re.compile(r"""(?<=[\w.!?])(?<!\b[rfb])(?<![\u0e00-\U0003ffff])["']""")
_OPEN_TAG = re.compile(r"<[^\W\d][\w:.-]*(?<!\d)( [^<>]*)?(?<!/)>\s*$|<h[1-6]>\s*$")
_NAME = r"[a-z_]\w[\w.]*(\([^()]*\))?"
_TAKES_NO_SPACE = re.compile(
    rf"""( [\s@¿¡\\] | </? | <[/|]?\w[^<>]*>     # such as a tag
    | \S[-_/=] (?<![-=!<>]{{2}}) | :: | \s[$\#€£]   # within a word, a path or code
    | (^|\s)(\*\*|__)                              # Markdown's emphasis
    | (^\s* | ^\s*(return|from|import)\s | =\s* | \w[(\[]) {_NAME}\.   # an attribute in code
    )$""",
    re.VERBOSE,
)
_ATTACHED = re.compile(r"\s|([.,;:!?)\]}]|\.\.\.|['\u2019]s)(\s|$)")


def takes_space(text: str) -> bool:
    """Whether a space would stand between `text` and a word."""
    line = _last_line(text)
    if not line or _UNSPACED.match(line[-1]) or _TAKES_NO_SPACE.search(line[-128:]):
        return False
    opened = _open_delimiters(line)
    return not opened or opened[-1] < len(line) - 1


def attaches(text: str) -> bool:
    """Whether it follows a word with no further space: it has its own, or is punctuation."""
    return not text[:1].isalnum() and _ATTACHED.match(text) is not None


def awaited_closer(text: str) -> str | None:
    """Of the innermost tag, bracket or quotation that its last line leaves open."""
    if _OPEN_TAG.search(text[-128:]):
        return "</"
    opened = _open_delimiters(line := _last_line(text))
    return _PAIRS[line[opened[-1]]] if opened else None


def phrase_ends(text: str) -> tuple[str, ...]:
    """The punctuation with which a phrase may close after `text`."""
    return _PHRASE_ENDS + _UNSPACED_PHRASE_ENDS * bool(_UNSPACED.search(text[-128:]))


def _last_line(text: str) -> str:
    return text[-_LINE:].rpartition("\n")[2]


def _open_delimiters(line: str) -> list[int]:
    """Where those brackets and quotation marks stand that are not closed."""
    opened: list[int] = []
    for found in _DELIMITER.finditer(line):
        mark, before = found[0], line[found.start() - 1 : found.start()]
        if mark in "'\u2019" and before.isalnum() and line[found.end() :][:1].isalnum():
            continue  # an apostrophe
        awaited = [_PAIRS[line[at]] for at in opened[-8:]]
        if mark in awaited:
            del opened[-1 - awaited[::-1].index(mark) :]
        elif mark in _PAIRS and not _STRAY_QUOTE.match(line, found.start()):
            opened.append(found.start())
    return opened
