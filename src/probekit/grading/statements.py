"""The value or the name that one sentence gives. Each function returns its readings, the likeliest first."""

import re
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from probekit.data.references import MATH, Span, trim
from probekit.grading.languages import FOREIGN_DIGITS
from probekit.grading.questions import YEAR, Question
from probekit.grading.units import unit_of
from probekit.grading.values import DATE, SCALES, SUPERSCRIPTS, TIME, plain_text, prose_words
from probekit.grading.words import (
    ARTICLES,
    COPULAS,
    FUNCTION_WORDS,
    NEGATIONS,
    NUMBER_WORDS,
    RELATIVES,
    SUBORDINATORS,
    Word,
    word_set,
    words_of,
)

_DIGITS = (
    r"\d+ \d+/\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}(?!\.?\d)"
    r"|(?:\d{1,3}(?:(?:,\d\d)*(?:,|\{,\})\d{3}|(?:[ ']|\\,)\d{3}(?!-[a-z]))+(?!\d)|\d+|(?=\.\d))(?:\.\d+)*(?:[eE][-+]?\d+)?"
)
_SYMBOL = (
    rf"\\[a-zA-Z]+|sqrt|pi\b|[π√∞{{}}()_{SUPERSCRIPTS}¼-¾]|(?:\^|(?<=\d)\*\*(?=-?\d))[{{(]?[-+–]?|(?<=\d)[xyz]{{2,3}}\b"
    r"|(?<![A-Za-z'])[a-z](?![A-Za-z']|\.[a-z])"
)
_SCALE = "|".join(SCALES)
_SPELT = "|".join(sorted(NUMBER_WORDS, key=len, reverse=True))
_LINK = re.compile(
    r"[$*]*(?:\\\))?,? ?(?P<word>\(?\b(?:and/or|and|or|but (?:it )?(?:could|might|may) (?:also )?be)(?:,? (?:maybe|possibly|perhaps|about|approximately),?)?|[,;/]) ?(?:\\\(|[$*]+)?",
    re.I,
)
_VERBS = word_set(
    "is are was were be equal has have had get got leave leaving give make cost need pay take total come amount add"
)
_FILLERS = word_set("about only now exactly approximately us to left with of up")  # between a verb and its value
_PREPOSITIONS = word_set("of in for from on over per than among into by at with not the all these those")
_RESULTS = word_set("mean give equal make leave result come total simplifie is")  # after "which"
_ARITHMETIC = ("add", "subtract", "multipl", "divid", "sum", "combin", "simplif", "round", "convert")
_PARTICLES = word_set("of and de van von da la del du s the")  # within a name


class Stated(NamedTuple):
    start: int
    end: int
    is_computed: bool = False  # it follows "="


@cache
def _value_pattern(foreign: bool) -> re.Pattern[str]:
    digits = f"{FOREIGN_DIGITS}|{_DIGITS}" if foreign else _DIGITS
    term = rf"[-–负負]?(?:\\?[$£€])?(?:{digits}|{_SYMBOL})++(?: ?\\?%| (?:{_SCALE}|and a half)\b)?"
    operator = r" ?(?:[-+*/×·÷=≈]|\\times|\\cdot|\\approx|[xX](?= ?\d)|times(?= 10\b)|(?<=10) ?to the(?: power of)?) *"
    return re.compile(
        rf"(?<![A-Za-z\d_.^/])(?:{DATE}|{TIME}|[(\[]-?[\d./]+(?:, ?-?[\d./]+)+[)\]]|{term}(?:{operator}{term})*+(?:st\b|nd\b|rd\b|th\b)?"
        rf"|(?P<spelt>(?i:(?:{_SPELT})(?:(?:[ -]|(?<=hundred) and )(?:{_SPELT}|{_SCALE}))*))\b(?!-))"
    )


def values_in(text: str, start: int, end: int, foreign: bool) -> list[Stated]:
    """Each number or formula, with its unit. A calculation counts as its result, and "1 or 2" as one value."""
    found: list[Stated] = []
    position, pattern = start, _value_pattern(foreign)
    for formula in [*MATH.finditer(text, start, end), None]:
        limit = formula.start() if formula else end
        while position < limit and (match := pattern.search(text, position, limit)):
            position = max(match.end(), position + 1)
            if match["spelt"] or any(each.isnumeric() or each == "π" for each in match[0]):
                low, high = _balanced(text, *match.span())
                position = max(position, with_unit := _unit_end(text, high, limit))
                found.append(_result(text, low, with_unit))
        if formula:
            low, high = formula.span(formula.lastindex or 0)
            position = _unit_end(text, formula.end(), end)
            if any(each.isdecimal() or each == "\\" for each in formula[0].strip("\\()[]")) and not text.startswith(
                ("\\angle", "\\triangle"), low
            ):
                found.append(_result(text, low, position if position > formula.end() else high))
    joined: list[Stated] = []
    for value in found:
        if joined and _are_listed(text, joined[-1], value):
            joined[-1] = joined[-1]._replace(
                end=value.end + (text[value.end : value.end + 1] == ")" and "(" in text[joined[-1].end : value.start])
            )
        else:
            joined.append(value)
    return joined


def _are_listed(text: str, first: Stated, second: Stated) -> bool:
    link = _LINK.fullmatch(text, first.end, second.start)
    if link and link["word"] in ",;":  # unlike "On day 3, 12 birds came"
        opening = words_of(text, max(0, first.start - 12), first.start)[-1:]
        return all(word.key in _VERBS | {"answer", "either"} for word in opening) and not first.is_computed
    return bool(link) and not second.is_computed


def _balanced(text: str, start: int, end: int) -> Span:
    piece = text[start:end]
    if piece.count("(") > piece.count(")"):
        start += len(piece) - len(piece.lstrip("("))
    elif piece.count(")") > piece.count("("):
        end = start + len(piece.rstrip(")"))
    return start, end


def _unit_end(text: str, start: int, limit: int) -> int:
    """Where the unit ends that follows here, if one does."""
    end = position = start
    for word in text[start : min(limit, start + 60)].partition("\n")[0].split(" ")[:7]:
        bare = word.rstrip(".,;:!?*") if "(" in word else word.rstrip(".,;:!?*)")
        if (
            bare
            and not bare[0].isdecimal()
            and bare != "in"
            and unit_of(plain_text(text[start : position + len(bare)]))
        ):
            end = position + len(bare)
        elif word not in ("", "per", "square", "cubic", "sq", "/", "·", "*"):
            break
        if bare != word and word != "*":
            break
        position += len(word) + 1
    return end


def _result(text: str, start: int, end: int) -> Stated:
    """A calculation ends in its result, but an equation such as y = 2x + 1 is the answer as a whole."""
    left, equals, right = text[start:end].rpartition("=")
    has_variables = re.search(r"(?<![\\a-z])[a-z](?![a-z])", left.replace(" x ", " "))
    is_calculation = (
        bool(equals and right.strip())
        and ("=" in left or not has_variables)
        and not any(link in left for link in (", ", " or ", " and "))
    )
    low, high = trim(text, end - len(right) if is_calculation else start, end, "") or (start, end)
    return Stated(low, high, is_calculation or text[max(0, start - 60) : start].rstrip(" *$£€(\\").endswith(("=", "≈")))


def stated_values(text: str, start: int, end: int, question: Question, foreign: bool) -> list[Span]:
    """The values that may be the sentence's point."""
    sentence = text[start:end]
    if (
        not prose_words(sentence)
        and len(MATH.findall(sentence)) <= 1
        and any(each.isdecimal() or each in "\\π" for each in sentence)
    ):
        formula = MATH.fullmatch(text, start, end)
        return [_result(text, *(formula.span(formula.lastindex or 0) if formula else (start, end)))[:2]]
    words, values = words_of(text, start, end), values_in(text, start, end, foreign)
    values = [each for each in values if _is_a_number(text, each, words, question)]
    if question.kind == "date":
        values = [each for each in values if YEAR.search(text, each.start, each.end)] or values
    asides = _asides(words, values)
    main = [each for each in values if not any(low <= each.start < high for low, high in asides)] or values
    is_bold = [
        each
        for each in main
        if text[start : each.start].rstrip("$").endswith("**") and text.count("**", start, each.start) % 2
    ]
    if stressed := is_bold or [each for each in main if each.is_computed]:
        return [stressed[-1][:2]]
    new = [each for each in main if not {word.key for word in words_of(text, *each[:2])[:1]} <= question.keys]
    if foreign or question.is_fact:
        # What the question counts tells more than grammar: "ten seasons, with 236 episodes".
        counted = [each for each in new if _next_key(words, each) in question.echoes - FUNCTION_WORDS]
        return [each[:2] for each in dict.fromkeys([*counted, *(new or main)[:: -1 if foreign else 1]])]
    after_verb = [each for each in main if _follows_a_verb(words, each)]
    free = [each for each in main if _previous_keys(words, each)[-1] not in _PREPOSITIONS]
    ranked = list(dict.fromkeys([*after_verb[::-1], *free, *main[::-1]]))
    likely = [each for each in ranked if each in new and (each in after_verb or each in free)]
    return [each[:2] for each in dict.fromkeys([*likely, *ranked[:1], *(each for each in ranked if each in new)])]


def _previous_keys(words: list[Word], value: Stated) -> list[str]:
    return ["", *(word.key for word in words if word.end <= value.start)]


def _next_key(words: list[Word], value: Stated) -> str:
    return next((word.key for word in words if word.start >= value.end), "")


def _follows_a_verb(words: list[Word], value: Stated) -> bool:
    before = [key for key in _previous_keys(words, value)[-4:] if key not in _FILLERS]
    is_rate = before[-3:-2] == ["take"] and before[-2].isdecimal()  # "It takes 3 painters 8 hours"
    return is_rate or not _VERBS.isdisjoint(before[-1:])


def _is_a_number(text: str, value: Stated, words: list[Word], question: Question) -> bool:
    """A number in words may be a pronoun or a part of a name."""
    if (
        not text[value.start].isascii()
        or not text[value.start].isalpha()
        or not text[value.start : value.end].split()[0].replace("-", "").isalpha()
        or any(map(str.isdecimal, text[value.start : value.end]))
    ):
        return True
    following = _next_key(words, value)
    if following in ("of", "is") or (text[value.start].isupper() and value.start > words[0].start):
        return False
    opens = value.start == words[0].start and (not following or following in SUBORDINATORS or question.kind == "number")
    return opens or (
        question.kind in ("number", "")
        and (_follows_a_verb(words, value) or following in question.echoes - FUNCTION_WORDS)
    )


def _asides(words: list[Word], values: list[Stated]) -> list[Span]:
    """The clauses that give a circumstance, a purpose or a description: "after giving away 3", "to have 12"."""
    found: list[Span] = []
    keys = [word.key for word in words]
    for index, (word, following) in enumerate(pairwise(words)):
        is_late = any(value.start < word.start and _previous_keys(words, value)[-1] != "the" for value in values)
        is_purpose = word.key == "to" and following.key.isalpha() and following.key not in ARTICLES | _FILLERS
        is_result = any(key.startswith(_ARITHMETIC) for key in keys[:index]) and following.key not in ("have", "reach")
        is_description = word.key in RELATIVES and is_late and keys[index - 1] not in ("mean", "find", "see", "know")
        if word.key == "which" and following.key in _RESULTS:
            is_description = is_description and "than" in keys[index:]
        resumes = word_set("is are was were equal give leave so and but")
        if word.key in SUBORDINATORS:
            resumes = word_set("so")
        elif not is_description and not (is_purpose and (index == 0 or (is_late and not is_result))):
            continue
        later = (each for each in words[index + 2 :] if each.gap.startswith((",", ";", ":")) or each.key in resumes)
        end = next((each.start for each in later), words[-1].end)
        if word.key in SUBORDINATORS or not any(each.is_computed and word.start < each.start < end for each in values):
            found.append((word.start, end))
    for index, word in enumerate(words):
        if "(" in word.gap and "\\" not in word.gap and any(value.end <= word.start for value in values):
            found.append(
                (word.start - 2, next((each.start for each in words[index + 1 :] if ")" in each.gap), words[-1].end))
            )
    return found


def stated_names(text: str, start: int, end: int, question: Question) -> list[Span]:
    """The words that answer, without those that restate the question. A denial or a hedge is kept whole."""
    everything = words_of(text, start, end)
    words, rest = _main_clause(everything, question)
    is_new = [word.key not in question.echoes for word in words]
    is_short = len(words) <= 4 and not any(
        word.key in FUNCTION_WORDS - {"and", "of"} or "," in word.gap for word in words
    )
    if not words or question.kind == "order" or is_denial(text, words, question) or (is_short and words == everything):
        return [(start, end)]
    names = [run for run in _names(words, question) if any(is_new[index] for index in run)]
    # Any word has a capital at the start of a sentence.
    is_subject = len(words) == 1 or words[1].gap not in ("", "-") or not is_new[1] or words[1].key.endswith("ed")
    names = [
        run
        for run in names
        if run != range(1) or is_subject or question.kind == "person" or words[0].key in question.offered
    ]
    placed = [run for run in names if all(word.key in ARTICLES for word in words[: run[0]])]
    placed += [run for run in names if _last_key(words, run[0]) in COPULAS]
    new = [index for index, each in enumerate(is_new) if each] or [
        index for run in _names(words, question)[-1:] for index in run
    ]
    if not new:
        return [(start, end)]
    if question.kind in ("person", "name") or question.offered:
        placed += names
    placed += [run for run in names if run[0] <= new[0]]
    run = placed[0] if placed else range(new[0], new[-1] + 1)
    rivals = [each for each in names if each != run and words[each[0]].key in question.offered]
    is_reworded = any(is_new[index] and not words[index].capital for index in range(len(words)))
    readings = [(words[each[0]].start, words[each[-1]].end) for each in [run, *rivals * is_reworded]]
    if rest and rest[0].key in ("but", "however") and not COPULAS.isdisjoint(word.key for word in rest):
        readings += [
            (rest[each[0]].start, rest[each[-1]].end)
            for each in _names(rest, question)
            if _last_key(rest, each[0]) in COPULAS
        ]
    return readings


def is_denial(text: str, words: list[Word], question: Question) -> bool:
    plain = [word for index, word in enumerate(words) if not (word.capital and index)]
    sentence = text[words[0].start : words[-1].end].lower()
    return (
        any(word.key in NEGATIONS - question.echoes for word in plain)
        or "no longer" in sentence
        or "used to be" in sentence
    )


def _last_key(words: list[Word], index: int) -> str:
    return next((word.key for word in reversed(words[:index]) if word.key not in ARTICLES), "")


def _main_clause(words: list[Word], question: Question) -> tuple[list[Word], list[Word]]:
    """And what follows the answer, as in "Lyon, which is south of Paris". In "not X but Y", it is Y."""
    for index, word in enumerate(words):
        before = [each.key for each in words[:index]]
        if word.key == "but" and not NEGATIONS.isdisjoint(before) and words[index + 1 :]:
            return _main_clause(words[index + 1 :], question)[0], []
        after_comma = "," in word.gap and word.key in RELATIVES | ARTICLES | {"not", "with", "of", "as", "however"}
        is_aside = word.gap[-1:] in ("(", ";", "—") or word.gap == "-" * (word.start - words[index - 1].end == 3) != ""
        is_hedge = not {"or", "could", "might", "maybe", "possibly"}.isdisjoint(
            each.key for each in words[index : index + 3]
        )
        opens = after_comma or is_aside or (not word.capital and word.key in ("but", "because", "whereas", "although"))
        has_answer = any(key not in question.echoes for key in before) and words[0].key not in ("of", "in", "between")
        if opens and has_answer and not is_hedge and NEGATIONS.isdisjoint(before):
            return words[:index], words[index:]
    return words, []


def _names(words: list[Word], question: Question) -> list[range]:
    """The runs of capitalised words. Several that are listed, as in "Paris or Lyon", make one run."""
    runs: list[range] = []
    for index, word in enumerate(words):
        is_name = (
            word.capital
            and word.key != "we"
            and (word.key not in FUNCTION_WORDS or (index > 0 and word.key not in ARTICLES))
        )
        between = {each.key for each in words[runs[-1].stop : index]} if runs else {"."}
        is_hedge = bool(between & {"or", "could", "might", "maybe"}) and between <= FUNCTION_WORDS | {"might"}
        is_pair = (
            "," in word.gap
            and not between
            and not any(each.gap == "," or each.key in ("or", "and") for each in words[index + 1 : index + 3])
        )
        goes_on = (
            between <= _PARTICLES
            and not (between and "," in words[runs[-1].stop].gap and words[index + 1 :])
            and word.gap not in (":", "—")
            and not ("," in word.gap and word.key in question.echoes)
        )
        if (
            is_name
            and (is_hedge or (goes_on and not (is_pair and words[index + 1 :] and not words[index + 1].capital)))
        ) or (not between and word.key.isdecimal() and word.gap in ("", "-")):
            runs[-1] = range(runs[-1].start, index + 1)
        elif is_name:
            runs.append(range(index, index + 1))
    return runs
