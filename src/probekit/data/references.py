"""The answer within a set's reference, and the boxes and formulas that it is found by."""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

Span = tuple[int, int]
MAX_PROSE = 600  # characters of prose examined, which keeps the patterns below cheap on any input
_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\boxed (-?[\w.]*\w)|\\.|[{}]", re.S)
# What may stand between the boxes of one answer, once formula delimiters are gone: ", and", "or x =".
_BOX_GAP = re.compile(r"[,;/]?\(?(?:and|or|and/or)?(?:maybe|possibly|perhaps|alternatively|else)?(?:([a-z])(?:_\d)?=)?")
_BOX_MARKUP = re.compile(r"\\(?:boxed|fbox|text|q?quad|[()\[\] ,;])|[\s{}$*~]")
_NEXT_PART = re.compile(
    r"\b(?:another|the (?:other|second|third|fourth)) (?:angle|root|side|value|number|point|zero|factor)\b", re.I
)
MATH = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?! )([^$\n]+?)(?<![ \\])\$(?!\d)", re.S)
# What a program or a spreadsheet writes for no value, and no one would give as an answer.
_NO_VALUE = re.compile(
    r"|n/a|N/A|NaN|nan|NaT|<NA>|<unk>|Err:\d{3}|#(?i:N/A|N/D|NV|GETTING_DATA)|#[^\W\d][\w/]{1,12}[!?]|#{3,}"
)
_ASKS_FOR_ALL = re.compile(
    r"\b(?:both|solve|respectively|for (?:which|what)|all that apply"
    r"|(?:find|list|give|name|state|determine|enter|select|choose|what are) (?:all|every|each)"
    r"|(?:find|list|give|state|determine|what are) (?:the|its) (?:\w+ ){0,2}(?:roots|solutions|zeros|zeroes|values"
    r"|factors|divisors|eigenvalues|coordinates|numbers|integers|primes))\b",
    re.I,
)
_ASKS_FOR_ONE = re.compile(
    r"\b(?:how (?:many|much)|the (?:sum|product|number) of|^when|what year|(?:give|find|name) (?:one|an?|any))\b", re.I
)
_LISTS_SEVERAL = re.compile(r"[^(\[]*(?:,(?!\d{3})| or |\\pm|±)")
_ROUNDED = re.compile(r"\.\d\d")
_IRRATIONAL = re.compile(r"sqrt|pi|ln|log|[√π]")


def is_missing(reference: str | None) -> bool:
    return bool(_NO_VALUE.fullmatch((reference or "").strip()))


def are_parts(question: str, references: Sequence[str]) -> bool:
    """Whether a list of references is the parts of one answer, and not answers of which any one is right."""
    if all(len(each.strip("() ")) == 1 and each.isupper() for each in references):
        return True
    is_mathematics = not any(re.search(r"(?<![\\a-z])[^\W\d]{3}", each) for each in references)
    if not _ASKS_FOR_ALL.search(question[-2000:]) or _ASKS_FOR_ONE.search(question[-2000:]):
        return False
    if not is_mathematics:
        return "both" in question.lower().split()
    values = [each.rpartition("=")[2] for each in references]
    # "2, 3" is a whole answer already, and 1.414 beside a root is that root worked out.
    is_whole = any(_LISTS_SEVERAL.match(each) for each in references)
    is_worked_out = any(map(_ROUNDED.search, values)) and any(map(_IRRATIONAL.search, values))
    return len(set(map(_size, values))) > 1 and not is_whole and not is_worked_out


def _size(reference: str) -> float | str:
    """The same for 0.5, 50%, 1/2 and \\frac{1}{2}."""
    text = reference.replace("}{", "/").strip("\\dfrac{}$ ").replace(" ", "")
    scale = 100 if text.endswith("%") else 1
    try:
        return round(float(Fraction(text[:50].rstrip("\\%")) / scale), 2) if "e" not in text.lower() else text
    except (ValueError, ZeroDivisionError):
        return text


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
        gap = _BOX_GAP.fullmatch(_BOX_MARKUP.sub("", text[end:following]))
        if not gap or (gap[1] and not re.search(rf"\b{gap[1]}(?:_\d)? ?=", text[max(0, start - 20) : start])):
            break
        count += 1
    return boxes[-count:]


def join_boxes(text: str, boxes: list[Span], keep_or: bool = False) -> str:
    parts = dict.fromkeys(text[start:end] for start, end in boxes)
    is_either = any("or" in text[end:start] for (_, end), (start, _) in pairwise(boxes))
    return (" or " if is_either and keep_or else ", ").join(parts)
