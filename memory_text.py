"""Split text into paragraphs and excerpts, and tell a person's words from a harness's."""

from __future__ import annotations

import re
import string
import zlib
from collections.abc import Iterator, Sequence

from memory_engine import is_foreign_rule, sentences, stripped_span

__all__: list[str] = []  # for the library's own use

# ---- Sentences, paragraphs and cuts -------------------------------------------------------------

Span = tuple[int, int]

SCAN_LIMIT = 60_000  # only this many characters of a text are analysed
LONG_LINE = 300
LONG_PARAGRAPH = 800
_SHORT_PARAGRAPH = 25

_BLOCK = re.compile(  # fenced code, or the lines up to a blank one
    r"^[ \t]*```.*?(?:\n[ \t]*```[^\n]*|\Z)|\S.*?(?=\n[ \t\r]*(?:\n|```)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_IS_HEADING = re.compile(r"#+ [^\n]*|\*\*[^\n*]*\*\*:?").fullmatch


def is_code(text: str, span: Span) -> bool:
    return text.startswith("```", span[0])


def paragraphs(text: str, end: int = SCAN_LIMIT) -> list[Span]:
    """Return the paragraphs' spans. A heading or a lead-in is joined to what it introduces."""
    spans: list[Span] = []
    for block in _BLOCK.finditer(text, 0, end):
        first, *rest = _split_block(text, stripped_span(text, *block.span()))
        if spans and _introduces(text, spans[-1], first):
            lead_start, _ = spans.pop()
            first = (lead_start, first[1])
        spans += [first, *rest]
    return spans


def _introduces(text: str, lead: Span, following: Span) -> bool:
    if following[1] - lead[0] > 2 * LONG_PARAGRAPH:
        return False
    if is_code(text, following) and following[1] - following[0] > LONG_LINE:
        return False
    is_short = lead[1] - lead[0] < _SHORT_PARAGRAPH  # such as "Done!"
    return is_short or is_lead_in(text[slice(*lead)])


def is_lead_in(text: str) -> bool:
    """Return whether the text ends with a colon or a heading, and so needs what follows it."""
    last_line = text.rpartition("\n")[2]
    return last_line.rstrip("*").endswith((":", "：")) or bool(_IS_HEADING(last_line))


_MIN_COMPRESSED_SHARE = 0.3  # of its size that prose keeps when compressed; a log keeps less
_MAX_SYMBOL_SHARE = 0.25  # of digits and punctuation in prose
_LETTERS = (string.ascii_letters + string.whitespace).encode() + bytes(range(128, 256))


def are_prose(text: str, spans: Sequence[Span]) -> Iterator[bool]:
    """Yield, for each span, whether it is mostly words and does not repeat the earlier spans."""
    compressor = zlib.compressobj()
    for span in spans:
        data = text[slice(*span)].encode(errors="replace")
        compressed = compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
        is_new = len(compressed) >= _MIN_COMPRESSED_SHARE * len(data)
        is_words = len(data.translate(None, _LETTERS)) <= _MAX_SYMBOL_SHARE * len(data)
        yield is_new and is_words and not is_code(text, span)


def _split_block(text: str, block: Span) -> list[Span]:
    """Split a long block at line ends, or at sentence ends where one line is too long."""
    start, end = block
    pieces = []
    while end - start > LONG_PARAGRAPH and not is_code(text, block):
        stop = text.rfind("\n", start, start + LONG_PARAGRAPH)
        if stop < 0:
            complete = sentences(text, start, start + LONG_PARAGRAPH)[:-1]
            stop = complete[-1][1] if complete else end
        if stop == end:
            break
        pieces.append(stripped_span(text, start, stop))
        start = stripped_span(text, stop, end)[0]
    return [*pieces, (start, end)]


def split_span(text: str, span: Span, chars: int) -> Iterator[Span]:
    """Split a span into spans of at most `chars` characters, at the best breaks available."""
    start, end = span
    while start < end:
        stop = end
        if end - start > chars:
            stop = max(start + 1, end_before(text, start, start + chars))
        yield start, stop
        start = stop


def line_at(text: str, start: int, end: int) -> Span:
    """Return the line that contains a match, or in a long line, the words around the match."""
    low = max(0, start - LONG_LINE // 2)
    high = min(len(text), end + LONG_LINE // 2)
    first = text.rfind("\n", low, start) + 1
    if first == 0 and low > 0:
        first = min(start, start_after(text, low, start))
    last = text.find("\n", end - 1, high)
    if last < 0:
        last = high if high == len(text) else max(end, end_before(text, end, high))
    return first, last


_BREAKS = ("\n", "}, ", "},", ". ", "。", "? ", "! ", ", ", " ")  # best first
_SHORT_EXCERPT = 200  # a shorter one with no break loses its partial word


def _min_excerpt(mark: str, chars: int) -> int:
    """Return how many of `chars` a cut at this break must keep. A line end is worth more loss."""
    return chars // 4 if mark == "\n" else chars // 2


def end_before(text: str, low: int, high: int) -> int:
    """Return the best end for an excerpt that starts at `low` and may run to `high`."""
    for mark in _BREAKS:
        at = text.rfind(mark, low + _min_excerpt(mark, high - low), high)
        if at >= 0 and not (mark == " " and text[at - 1].isdigit()):  # keep a number with its unit
            return at + len(mark.rstrip())
    if high - low >= _SHORT_EXCERPT:
        return high
    return low + len(re.sub(r"[!-~]+$", "", text[low:high]))


def start_after(text: str, low: int, high: int) -> int:
    """Return the best start for an excerpt that ends at `high` and may begin at `low`."""
    for mark in _BREAKS:
        at = text.find(mark, low, high - _min_excerpt(mark, high - low))
        if at >= 0 and not (mark == " " and text[at - 1 : at].isdigit()):
            return at + len(mark)
    if high - low >= _SHORT_EXCERPT:
        return low
    return high - len(re.sub(r"^[!-~]+", "", text[low:high]))


def clip(text: str, chars: int) -> str:
    """Truncate a line at a word boundary, since half a value would read as a different value."""
    if len(text) <= chars:
        return text
    kept = re.sub(r"(?:\s+\S*\d)*\s+\S*$|[!-~]+$", "", text[: chars + 1])
    return f"{kept} …"


# ---- Text in the user's role that no person wrote -----------------------------------------------

# There are two kinds. Tool output (`is_output`) fades like any tool result. Context is what a
# harness adds to a request: a command's expansion, instructions, an editor's state. `fit` keeps
# context with the request, and `own_words` removes it.

_HARNESS_TAG = re.compile(
    r"\s*<((?:[a-z]+[_-])*(?:reminder|caveat|notice|notification|warning|error|environment|system|tool"
    r"|observation|output|result|response|returncode|stdout|stderr)s?"
    r"(?:[_-](?:details|context|message|info|instructions?))?|exit_?code)[\s>]"
).match
_OUTPUT_OPENING = re.compile(
    r"\s*(?:observation\b[ \d]*:|execution result\b|exit ?code: ?-?\d|<returncode>|code output:"
    r"|(?:tool|function)(?: \S+)? (?:output|result|response|returned)s?:"
    r"|\[[^\]\n]{1,200}\] result:"
    r"|\[(?:system|reminder|tool)(?: (?:message|note|notice|reminder|output|result))?[\]:])",
    re.IGNORECASE,
).match
_SHELL_PROMPT = re.compile(r"\n(?:bash-\$|\[Command finished with exit code -?\d+\])\s*$").search
is_local_command = re.compile(r"\s*<(?:command-name>|local-command-)").match  # it calls no model
is_command = re.compile(  # what Claude Code sends in place of a message
    r"\s*(?:<command-(?:name|message)>|\[Request interrupted by user|Base directory for this skill:"
    r"|This session is being continued from a previous conversation)"
).match
_TAG = (  # the tags that harnesses are known to write; any other tag counts as the person's
    r"(?:system|ide|bash|local-command|command|user|task|teammate|hook|session|environment|codex"
    r"|turn|subagent|additional|tool|function|permissions|collaboration|state|workspace"
    r"|recommended)"
    r"[_-][a-z_-]{1,40}|skill|INSTRUCTIONS|heartbeat"
)
_OPENING_TAG = re.compile(
    rf"\s*(?:# \w+\.md instructions.*\s*)?"
    rf"<(?!user[_-](?:profile|info|data|bio))({_TAG})(?: [^<>]{{0,200}})?>"
).match
_CLOSING_TAG = re.compile(rf"</({_TAG})>\s*\Z").search
_IS_REQUEST_TAG = re.compile(r"user[_-](?:query|message|request|input|prompt)").fullmatch
_ENVELOPE = re.compile(  # a chat gateway's fields, or all that an editor puts before the request
    r"\s*[^\n]{0,80}(?:metadata|context)\)?:\n```json\n.*?\n```"
    r"|\s*# .*?\n## My request(?: for \w+)?:",
    re.DOTALL,
).match


def own_words(text: str) -> str:
    """Return a user message without the blocks that a harness put before and after it."""
    if is_command(text):
        return ""
    start = 0
    while block := _ENVELOPE(text, start) or _OPENING_TAG(text, start):
        start = block.end()
        if not block.lastindex:  # an envelope, which has no closing tag
            continue
        tag = block[1]
        closing = text.find(f"</{tag}>", start)
        if closing < 0:
            return text[block.start() :].strip()
        if _IS_REQUEST_TAG(tag):
            return text[start:closing].strip()
        if "notification" in tag and is_output(text):
            return ""
        start = closing + len(f"</{tag}>")
    end = len(text)
    while block := _CLOSING_TAG(text, max(start, end - 100), end):
        opening = text.rfind(f"\n<{block[1]}>", start, end)
        if opening < 0:
            break
        end = opening
    return text[start:end].strip()


def is_output(text: str) -> bool:
    """Return whether the text starts like tool output, or has only a harness's tagged blocks."""
    if _OUTPUT_OPENING(text) or _SHELL_PROMPT(text[-60:]):
        return True
    at = 0
    last_tag = ""
    while block := _HARNESS_TAG(text, at):
        last_tag = block[1]
        closing = text.find(f"</{last_tag}>", block.end())
        if closing < 0:
            return False
        at = closing + len(f"</{last_tag}>")
    rest = text[at:].strip()
    if "notification" in last_tag:  # no person prompted it, so a line after it is the harness's
        return "\n" not in rest
    return at > 0 and not rest


# ---- Private text, pasted text and rules --------------------------------------------------------


_PRIVATE = re.compile(r"<private>(.*?)(?:</private>|\Z)", re.DOTALL | re.IGNORECASE)
_PASTE = re.compile(r"<pasted_content[^<>]*>(.*?)(?:</pasted_content[^<>]*>|\Z)", re.DOTALL)
_OPENS_AS_RULE = re.compile(
    r"\W*(?:(?:and|but|also|so|please|remember(?: to)?|we|you)[,:]? )*(?:should |must )?"
    r"(?:always|never(?! ?mind)|from now on|going forward|in (?:the )?future|as a rule|by default"
    r"|(?:every|each|any) ?time (?:you|we)|whenever|in this (?:repo\w*|project|codebase))\b",
    re.IGNORECASE,
).match


def private_in(text: str) -> set[str]:
    return {words.strip() for words in _PRIVATE.findall(text)}


def without_private(text: str) -> str:
    return _PRIVATE.sub("", text)


def split_pastes(text: str) -> Iterator[tuple[str, bool]]:
    """Yield (part, is pasted) for each part of the text, going by its `pasted_content` tags."""
    return ((part, i % 2 == 1) for i, part in enumerate(_PASTE.split(text)) if part.strip())


def opens_as_rule(sentence: str) -> bool:
    """Return whether a sentence starts like a standing rule, as with "Always" or "From now on"."""
    is_short = len(sentence) <= LONG_LINE // 2
    return bool(_OPENS_AS_RULE(sentence)) or (is_short and is_foreign_rule(sentence))
