"""The answer within a set's reference, and the boxes and formulas that it is found by."""

import re
from itertools import pairwise

Span = tuple[int, int]
MAX_PROSE = 600  # characters of prose examined, which keeps the patterns below cheap on any input
_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\boxed (-?[\w.]*\w)|\\.|[{}]", re.S)
# What may stand between the boxes of one answer, once formula delimiters are gone: ", and", "or x =".
_BOX_GAP = re.compile(r"(?:[,;]|[,;]?(?:and|or))(?:([a-z])(?:_\d)?=)?")
_NEXT_PART = re.compile(
    r"\b(?:another|the (?:other|second|third|fourth)) (?:angle|root|side|value|number|point|zero|factor)\b", re.I
)
MATH = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?! )([^$\n]+?)(?<![ \\])\$(?!\d)", re.S)


def is_missing(reference: str | None) -> bool:
    """Whether it is what a program writes for no value, and no one would give as an answer."""
    return (reference or "").strip() in ("", "n/a", "N/A", "#N/A", "NaN", "nan", "<NA>", "<unk>")


def final_reference(text: str) -> str:
    """The answer within a reference, which may be a worked solution or carry its unit in brackets."""
    if marked := re.search(r"(?:####|\nA:)([^\n#]{1,200})$", text.rstrip()[-300:]):
        text = marked[1] if "\\boxed" not in text else text
    if boxes := find_boxes(text):
        # Boxes far apart are usually steps or alternatives, but "another angle ... the third angle" lists parts.
        parts = all(_NEXT_PART.search(text, end, start) for (_, end), (start, _) in pairwise(boxes))
        text = join_boxes(text, boxes if parts else last_boxes(text, boxes))
    text = text.strip()
    if len(text) > MAX_PROSE:
        return text
    if (math := MATH.match(text)) and math.end() == len(text):
        text = math[math.lastindex or 0].strip()
    text = re.sub(r"^([-\d.,/:]+) +\((?![xyzabn]\))[A-Za-z][A-Za-z .'/-]*[\d^]*\)$", r"\1", text)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def trim(text: str, start: int, end: int, marks: str = "*`") -> Span | None:
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip(marks + " \t\r\n"))
    end = start + len(text[start:end].rstrip(marks + (".!\u3002\u0964\u06d4" if marks else "") + " \t\r\n"))
    return (start, end) if start < end else None


def find_boxes(text: str) -> list[Span]:
    boxes: list[Span] = []
    latest = 0
    opened: list[int | None] = []  # for each open brace, where its box's content starts
    for token in _BRACES.finditer(text):
        if token[1]:
            latest = token.start(1)
            boxes.append(token.span(1))
        elif token[0] == "}":
            start = opened.pop() if opened else None
            # An empty box repeats the instruction. Of nested boxes the inner one counts.
            if start is not None and start > latest and (box := trim(text, start, token.start(), "")):
                latest = start
                boxes.append(box)
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(None if token[0] == "{" else token.end())
    return boxes


def last_boxes(text: str, boxes: list[Span]) -> list[Span]:
    """The last box, with those that are listed before it."""
    count = 1
    for (start, end), (following, _) in reversed(list(pairwise(boxes))):
        gap = _BOX_GAP.fullmatch(re.sub(r"\\(?:boxed|fbox|text|q?quad|[()\[\] ,;])|[\s{}$*~]", "", text[end:following]))
        if not gap or (gap[1] and not re.search(rf"\b{gap[1]}(?:_\d)? ?=", text[max(0, start - 20) : start])):
            break
        count += 1
    return boxes[-count:]


def join_boxes(text: str, boxes: list[Span]) -> str:
    parts = dict.fromkeys(text[start:end] for start, end in boxes)
    names = all(re.fullmatch(r"(?:\\text\{)?[A-Za-z .]{3,}\}?", part) for part in parts)
    return (" and " if names else ", ").join(parts)
