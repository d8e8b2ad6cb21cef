"""The numbers, formulas, letters and names that a sentence mentions, and the lists that they form."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from string import ascii_uppercase

from probekit.data.grading.languages import FOREIGN_DIGITS
from probekit.data.grading.questions import Question
from probekit.data.grading.units import unit_of
from probekit.data.grading.values import DATE, POWER, SCALES, SPELT, SUPERSCRIPTS, TIME, plain_text
from probekit.data.grading.words import ARTICLES, FUNCTION_WORDS, Word, word_set, words_of
from probekit.data.references import MATH, Span, trim

MOST_UNLISTED = 10  # letters that are taken for options where none are known
_DIGITS = (
    r"\d+ \d+/\d+|(?:\d{1,3}(?:(?:,\d\d)*(?:,|\{,\})\d{3}|(?:[ ']|\\,)\d{3}(?!-[a-z]))+(?!\d)|\d+|(?=\.\d))"
    rf"(?:\.\d+)*(?:{POWER})?"
)
_SYMBOL = (
    rf"\\[a-zA-Z]+|sqrt|pi\b|[π√∞{{}}()_{SUPERSCRIPTS}¼-¾]|(?:\^|(?<=\d)\*\*(?=-?\d))[{{(]?[-+]?"
    r"|(?<=\d)(?:[xyz]{2,3}|st|nd|rd|th)\b|(?<![A-Za-z'])[a-z](?![A-Za-z']|\.[a-z])"
)
_OPERATOR = (
    r" ?(?:[-+*/\u00d7·\u22c5÷=≈±<>≤≥]|(?<= )(?:to|out of|times|divided by) |\\times|\\cdot|\\approx|[xX](?= ?\d)) *"
)
_VARIABLE = re.compile(r"(?<![\\a-z])(?!x \d)[a-z](?![a-z])")
_LETTER = re.compile(r"(?<![A-Za-z\d'°μµ_^])(?<!\d )[A-Z](?![A-Za-z\d'_^]|\.[A-Z])")
_ALTERNATIVES = word_set("or could might may")
_PADDING = word_set("maybe possibly perhaps so it is also be but although option choice about approximately either")
PARTICLES = word_set("of de van von da la del du 's the")  # within a name


@dataclass(frozen=True)
class Mention:
    """One thing, or a list of things: "A, C and D", or the hedge "4 or maybe 9"."""

    start: int
    end: int
    parts: tuple[str, ...]
    link: str = ","  # or "and", or "or"
    is_computed: bool = False  # it follows "="

    @classmethod
    def at(cls, text: str, start: int, end: int) -> "Mention":
        return cls(start, end, (text[start:end],))

    @property
    def text(self) -> str:
        if self.link == "and":
            return f"{', '.join(self.parts[:-1])} and {self.parts[-1]}"
        return (" or " if self.link == "or" else ", ").join(self.parts)

    def joined(self, other: "Mention", link: str) -> "Mention":
        link = max(self.link, other.link, link)  # "or" outweighs "and"
        return replace(self, end=other.end, parts=self.parts + other.parts, link=link)


def link_in(gap: str, label_words: int = 0) -> str:
    """The "or", "and" or "," by which the text between two mentions lists them. A few words may describe the first."""
    words = [word.key for word in words_of(gap) if word.key not in _PADDING]
    if _ALTERNATIVES.intersection(words[-1:]) and len([key for key in words[:-1] if key != "and"]) <= label_words:
        return "or"
    if words in (["and"], ["and", "the"]):
        return "and"
    return "," if not words_of(gap) and gap.strip(" $*()[]{}\\") in (",", ";", "/") else ""


def as_lists(text: str, mentions: Iterable[Mention], label_words: int = 0) -> list[Mention]:
    found: list[Mention] = []
    for each in mentions:
        link = link_in(text[found[-1].end : each.start], label_words) if found else ""
        if link and not (each.is_computed and link != "or"):
            found[-1] = found[-1].joined(each, link)
        else:
            found.append(each)
    return found


def letters(text: str, start: int, end: int, options: Sequence[str]) -> list[Mention]:
    """The options' letters. One may be followed by its option's text, which is passed over."""
    found, position, known = list[Mention](), start, ascii_uppercase[: len(options) or MOST_UNLISTED]
    for match in _LETTER.finditer(text, start, end):
        if match[0] in known and match.start() >= position:
            each = Mention.at(text, *match.span())
            gap = text[position : each.start]
            link = link_in(gap) if gap.strip("()* \n") else ","
            if found and link and not (link == "," and text.startswith(" is ", each.end)):
                found[-1] = found[-1].joined(each, link)
            else:
                found.append(each)
            rest = text[each.end : end].lstrip(").:*- ")
            option = options[known.index(match[0])].rstrip(".") if options else ""
            position = end - len(rest) + len(option) if option and rest.lower().startswith(option.lower()) else each.end
    return found


def names(text: str, words: list[Word], question: Question) -> list[Mention]:
    """The runs of capitalised words, except those that only restate the question."""
    runs: list[list[Word]] = []
    last = -9
    for index, word in enumerate(words):
        is_name = word.capital and word.key != "we" and word.key not in (ARTICLES if index else FUNCTION_WORDS)
        between = words[last + 1 : index + 1]
        goes_on = runs and all(each.gap in ("", "-", ".", "'") for each in between)
        if (
            goes_on
            and (is_name or (word.key.isdecimal() and len(between) == 1))
            and PARTICLES.issuperset(each.key for each in between[:-1])
        ):
            runs[-1].append(word)
        elif is_name:
            runs.append([word])
        else:
            continue
        last = index
    echoes = question.echoes & question.keys
    new = (run for run in runs if any(word.capital and word.key not in echoes for word in run))
    return as_lists(text, (Mention.at(text, run[0].start, run[-1].end) for run in new))


@cache
def _value_pattern(foreign: bool) -> re.Pattern[str]:
    digits, scale = f"{FOREIGN_DIGITS}|{_DIGITS}" if foreign else _DIGITS, "|".join(SCALES)
    term = rf"[-\u2013±负負]?(?:\\?[$£€])?(?:{digits}|{_SYMBOL})++(?: ?\\?%| (?:{scale}|and a half)\b)?"
    spelt = rf"(?>{SPELT})(?(part)|(?!-| (?:of|is)\b))"
    row = r"[(\[][-+]?[\d./∞π√]+(?:, ?[-+]?[\d./∞π√]+)+[)\]]"
    sign = r"(?:(?<!\d )(?:[Nn]egative|[Mm]inus) )?"
    return re.compile(
        rf"(?s:{MATH.pattern})|(?<![A-Za-z\d_.^/])"
        rf"(?:{DATE}|{TIME}|{row}|{sign}(?:{term}(?:{_OPERATOR}{term})*+|(?P<spelt>{spelt})))"
    )


def values(text: str, start: int, end: int, foreign: bool) -> Iterator[Mention]:
    """Each number or formula, with its unit. A calculation counts as its result."""
    while start < end and (match := _value_pattern(foreign).search(text, start, end)):
        start = max(match.end(), start + 1)
        is_formula = match.lastindex and match.lastindex <= MATH.groups
        low, high = match.span(match.lastindex or 0) if is_formula else _balanced(text, *match.span())
        has_command = is_formula and "\\" in text[low:high] and not text.startswith(("\\angle", "\\triangle"), low)
        if match["spelt"] or has_command or any(each.isnumeric() or each == "π" for each in match[0]):
            unit_end = _unit_end(text, match.end() if is_formula else high, end)
            yield result_of(text, low, unit_end or high)
            start = max(start, unit_end)


def _balanced(text: str, start: int, end: int) -> Span:
    """Without the brackets of a remark that it stands in."""
    piece = text[start:end]
    unclosed = piece.count("(") + piece.count("[") - piece.count(")") - piece.count("]")
    if piece.startswith("(") and (unclosed > 0 or "=" in piece):
        start, unclosed = start + 1, unclosed - 1
    return start, end - (unclosed < 0 and piece.endswith(")"))


def _unit_end(text: str, start: int, limit: int) -> int:
    """Where the unit ends that follows here, or 0."""
    end, position = 0, start
    for word in text[start : min(limit, start + 80)].partition("\n")[0].split(" ")[:7]:
        bare = word.rstrip(".,;:!?*" if "(" in word else ".,;:!?*)")
        if bare not in ("", "in") and not bare[0].isdecimal() and _is_unit(text[start : position + len(bare)]):
            end = position + len(bare)
        elif word not in ("", "per", "square", "cubic", "sq", "/", "·", "\\cdot"):
            break
        if bare != word:
            break
        position += len(word) + 1
    return end


@lru_cache(2**12)
def _is_unit(text: str) -> bool:
    return bool(unit_of(plain_text(text)))


def result_of(text: str, start: int, end: int) -> Mention:
    """A calculation ends in its result, but an equation such as y = 2x + 1 is the answer as a whole."""
    left, equals, right = text[start:end].rpartition("=")
    is_list = any(link in left for link in (", ", " or ", " and ", "_{"))
    is_calculation = bool(equals and right.strip()) and ("=" in left or not _VARIABLE.search(left)) and not is_list
    span = trim(text, end - len(right) if is_calculation else start, end, "") or (start, end)
    follows = text[max(0, start - 60) : start].rstrip(" *$£€(\\").endswith(("=", "≈"))
    return replace(Mention.at(text, *span), is_computed=is_calculation or follows)
