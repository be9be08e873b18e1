"""What a text is made of: its sentences and paragraphs, and what of it a person wrote."""

from __future__ import annotations

import re
import string
import zlib
from collections.abc import Iterator, Sequence

from memory_engine import is_foreign_rule, sentences, stripped_span

__all__: list[str] = []  # for the library's own use

# ---- Sentences, paragraphs and cuts -------------------------------------------------------------

Span = tuple[int, int]

SCAN_LIMIT = 60_000  # characters of one text that are read for its words and values
LONG_LINE = 300
LONG_PARAGRAPH, _SHORT_PARAGRAPH = 800, 25

_BLOCK = re.compile(  # fenced code, or the lines up to a blank one
    r"^[ \t]*```.*?(?:\n[ \t]*```[^\n]*|\Z)|\S.*?(?=\n[ \t\r]*(?:\n|```)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_IS_HEADING = re.compile(r"#+ [^\n]*|\*\*[^\n*]*\*\*:?").fullmatch


def is_code(text: str, span: Span) -> bool:
    return text.startswith("```", span[0])


def paragraphs(text: str, end: int = SCAN_LIMIT) -> list[Span]:
    """Passages that can be read alone. A heading or a lead-in stays with what it introduces."""
    found: list[Span] = []
    for block in _BLOCK.finditer(text, 0, end):
        first, *rest = _pieces(text, stripped_span(text, *block.span()))
        if found and _introduces(text, found[-1], first):
            first = (found.pop()[0], first[1])
        found += [first, *rest]
    return found


def _introduces(text: str, lead: Span, following: Span) -> bool:
    if following[1] - lead[0] > 2 * LONG_PARAGRAPH:
        return False
    if is_code(text, following) and following[1] - following[0] > LONG_LINE:
        return False
    if lead[1] - lead[0] < _SHORT_PARAGRAPH:  # "Done!"
        return True
    return leads_in(text[slice(*lead)])


def leads_in(text: str) -> bool:
    """Whether it ends with a colon or a heading, and so says nothing without what follows."""
    last_line = text.rpartition("\n")[2]
    return last_line.rstrip("*").endswith((":", "：")) or bool(_IS_HEADING(last_line))


NOVELTY = 0.3  # the least that prose compresses to, after the text before it. A log goes lower
SYMBOLS = 0.25  # the largest share of digits and signs in prose
_LETTERS = (string.ascii_letters + string.whitespace).encode() + bytes(range(128, 256))


def are_prose(text: str, spans: Sequence[Span]) -> Iterator[bool]:
    """For each passage, whether it is mostly words, and says more than the passages before it."""
    compressor = zlib.compressobj()
    for span in spans:
        data = text[slice(*span)].encode(errors="replace")
        packed = compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
        is_new = len(packed) >= NOVELTY * len(data)
        is_words = len(data.translate(None, _LETTERS)) <= SYMBOLS * len(data)
        yield is_new and is_words and not is_code(text, span)


def _pieces(text: str, block: Span) -> list[Span]:
    """A long block in runs of whole lines, or of whole sentences where one line is too long."""
    start, end = block
    pieces = []
    while end - start > LONG_PARAGRAPH and not is_code(text, block):
        stop = text.rfind("\n", start, start + LONG_PARAGRAPH)
        if stop < 0:
            whole = sentences(text, start, start + LONG_PARAGRAPH)[:-1]
            stop = whole[-1][1] if whole else end
        if stop == end:
            break
        pieces.append(stripped_span(text, start, stop))
        start = stripped_span(text, stop, end)[0]
    return [*pieces, (start, end)]


def stretches(text: str, span: Span, chars: int) -> Iterator[Span]:
    """A span in pieces of at most so many characters, which end at the best breaks there are."""
    start, end = span
    while start < end:
        stop = (
            end if end - start <= chars else max(start + 1, end_before(text, start, start + chars))
        )
        yield start, stop
        start = stop


def line_at(text: str, start: int, end: int) -> Span:
    """The line that holds a match, or if that is long, the sentence or the words around it."""
    low, high = max(0, start - LONG_LINE // 2), min(len(text), end + LONG_LINE // 2)
    first = text.rfind("\n", low, start) + 1 or (low and min(start, start_after(text, low, start)))
    last = text.find("\n", end - 1, high)
    if last < 0:
        last = high if high == len(text) else max(end, end_before(text, end, high))
    return first, last


_BREAKS = ("\n", "}, ", "},", ". ", "。", "? ", "! ", ", ", " ")  # best first


def end_before(text: str, low: int, high: int) -> int:
    """Where to stop a passage that starts at `low` and may run to `high`."""
    for mark in _BREAKS:
        at = text.rfind(mark, low + (high - low) // (2 if mark != "\n" else 4), high)
        if at >= 0 and not (mark == " " and text[at - 1].isdigit()):
            return at + len(mark.rstrip())
    return low + len(re.sub(r"[!-~]+$", "", text[low:high])) if high - low < 200 else high


def start_after(text: str, low: int, high: int) -> int:
    for mark in _BREAKS:
        at = text.find(mark, low, high - (high - low) // (2 if mark != "\n" else 4))
        if at >= 0 and not (mark == " " and text[at - 1 : at].isdigit()):
            return at + len(mark)
    return high - len(re.sub(r"^[!-~]+", "", text[low:high])) if high - low < 200 else low


def clip(text: str, chars: int) -> str:
    """The first words of a line. Half a value would read as a whole, wrong one."""
    if len(text) <= chars:
        return text
    kept = re.sub(r"(?:\s+\S*\d)*\s+\S*$|[!-~]+$", "", text[: chars + 1])
    return f"{kept} …"


# ---- Text that has the user's role, and that no person wrote ------------------------------------

# It is of two kinds. Output is a tool's, and fades as a result does. Context is what a harness sets
# beside a request: a command's expansion, instructions, an editor's state. `fit` keeps that with
# the request, and `own_words` leaves it out for whoever must know who spoke.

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
_TAG = (  # those that harnesses are known to write. Any other is the person's own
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
_HOLDS_REQUEST = re.compile(r"user[_-](?:query|message|request|input|prompt)").fullmatch
_ENVELOPE = re.compile(  # a chat gateway's fields, or all that an editor puts before the request
    r"\s*[^\n]{0,80}(?:metadata|context)\)?:\n```json\n.*?\n```"
    r"|\s*# .*?\n## My request(?: for \w+)?:",
    re.DOTALL,
).match


def own_words(text: str) -> str:
    """A text in the user's role, without what a harness has marked as its own."""
    if is_command(text):
        return ""
    start, end = 0, len(text)
    while found := _ENVELOPE(text, start) or _OPENING_TAG(text, start):
        start = found.end()
        if found.lastindex:
            closing = text.find(f"</{found[1]}>", start)
            if closing < 0:
                return text[found.start() :].strip()
            if _HOLDS_REQUEST(found[1]):
                return text[start:closing].strip()
            if "notification" in found[1] and is_output(text):
                return ""
            start = closing + len(f"</{found[1]}>")
    while found := _CLOSING_TAG(text, max(start, end - 100), end):
        if (opening := text.rfind(f"\n<{found[1]}>", start, end)) < 0:
            break
        end = opening
    return text[start:end].strip()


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


def pastes_apart(text: str) -> Iterator[tuple[str, bool]]:
    """Its parts, each with whether a log's tags mark it as pasted."""
    return ((part, k % 2 == 1) for k, part in enumerate(_PASTE.split(text)) if part.strip())


def opens_as_rule(sentence: str) -> bool:
    """Whether its first words say that it is meant to last."""
    is_short = len(sentence) <= LONG_LINE // 2
    return bool(_OPENS_AS_RULE(sentence)) or (is_short and is_foreign_rule(sentence))


def is_output(text: str) -> bool:
    """Whether it opens as tool output does, or is nothing but a harness's tagged blocks."""
    if _OUTPUT_OPENING(text) or _SHELL_PROMPT(text[-60:]):
        return True
    at, is_notification = 0, False
    while tag := _HARNESS_TAG(text, at):
        closing = f"</{tag[1]}>"
        if (end := text.find(closing, tag.end())) < 0:
            return False
        at, is_notification = end + len(closing), "notification" in tag[1]
    rest = text[at:].strip()
    if is_notification:  # it comes unasked, so a line after it is the harness's advice
        return "\n" not in rest
    return at > 0 and not rest
