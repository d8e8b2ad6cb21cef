"""Finding the final answer in a reply. The grader, the votes and the `answer` pool all use `find_answer`.

It knows the question, and never the reference. So it works live, and the reference cannot sway a vote.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from probekit.data.references import MAX_PROSE, Span, find_boxes, join_boxes, last_boxes, trim
from probekit.grading.json_replies import answer_field
from probekit.grading.languages import ANSWER_WORDS, COPULAS, is_foreign, number_readings
from probekit.grading.letters import chosen_letters
from probekit.grading.questions import Question, read_question
from probekit.grading.replies import next_questions, own_text
from probekit.grading.statements import stated_names, stated_values, values_in
from probekit.grading.values import Words, parse, prose_words
from probekit.grading.words import FUNCTION_WORDS, sentence_end, sentences, word_set, words_of

_LEAD = re.compile(r"(?:\\boxed\{|<answer>|####|(?i:\banswer\b(?: is)?)[*:]*)[\s(*$]*\Z")
_MARKER = re.compile(
    r"(?P<terse>####|^A:)|<answer>|(?i:(?P<preface>(?:to (?:\w+ ){1,2}(?:the|our|an)(?: final)?|by[- ]step|detailed) )?"
    r"\b(?:answers?(?: to [^\n.:]{1,40}?)?|(?:correct|right|best) (?:option|choice)s?)\*{0,2}"
    r"(?: (?P<verb>is|are|would be|will be|should be)\b(?! not\b):?| ?[:=])|^[#* ]{0,12}(?:final )?answer\*{0,2}$"
    rf"|(?<![a-z])(?:{'|'.join(ANSWER_WORDS)})(?: finale?| correcte?a?)?\*{{0,2}}"
    rf"(?: ?(?:{'|'.join(COPULAS)})(?![a-z]):?| ?[:=]))",
    re.M,
)
_WORKING = re.compile(
    r"\W*(?:first,|step|let|okay|ok|hmm|to (?:answer|find|solve|calculate|determine)|we (?:need|know|start))\b"
    r"|\W*first,|.*[:?]\W*$",
    re.I,
)
_EXPLANATION = re.compile(
    r"\W*(?:explanation|reason(?:ing)?|because|since|(?:this|that)(?: is|'s) because|here(?: is|'s) (?:how|why)|"
    r"(?:to )?(?:check|verify)|note)\b",
    re.I,
)
_INFERENCE = re.compile(r"\W*(?:so|therefore|thus|hence|then|finally|in (?:conclusion|short|summary))\b", re.I)
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|correction|I mean|on second thought|scratch that)\b", re.I)
_NO_CONCLUSION = re.compile(
    r"(?:[-+/=,:;?]|\.\.\.|\b(?:and|then|so|but|or|the|an?|is|are|of|to|we|if|by|that|which))\**$"
    r"|(?i:^\W*(?:(?:now|so|first|next|then|ok|okay),? )?(?:try|let|let's|suppose|assume|consider)\b"
    r"|\b(?:we|you|I) (?:need|have) to (?:add|subtract|multiply|divide)\b(?!.*(?:=|\bget|\bis\b|\bgiv))"
    r"|\b(?:(?:that|this|it)(?: is|'s) (?:wrong|incorrect|not right|a mistake)|I (?:cannot|can't|give up)"
    r"|(?:don't|do not) know|not sure|no idea|hmm)\b)"
)
_PLEASANTRY = re.compile(
    r"\b(?:hope (?:this|that|it|you)|let me know|feel free|thanks?(?: you| for)|anything else|would you like"
    r"|(?:great|good|easy|tricky|interesting) (?:question|one)|happy to help)\b|^\W*(?:sure|certainly|of course)\W*$",
    re.I,
)
_YES_OR_NO = re.compile(
    r"[\s*\"(]*((?:yes|no|true|false)(?:(?:,? or(?: maybe)? | and |/)(?:yes|no|true|false))?)"
    r"(?:[*\")]*(?:$|[,.:;!\n]| [-(—]| because| since)|(?<=yes) (?=it|he|she|they)\b)",
    re.I,
)
_ALTERNATIVE = re.compile(
    r"(?:[}$*,. ]|\\\)){1,6}\(?(?:or|(?:but |although )?(?:it )?(?:could|might|may) also be)"
    r"(?:,? (?:maybe|possibly|perhaps|it (?:is|could be|might be)),?)? (?=[-$\\(]*(?:\d|[A-Z]\b))",
    re.I,
)
_NO_VALUES = word_set("correct right follow below following")  # "The answer is correct."


@dataclass(frozen=True)
class Answer:
    text: str  # what `start:end` says, with its boxes joined and its number as English writes it
    start: int
    end: int
    statement: Span  # the box, the field or the sentence that gives it
    is_marked: bool  # or else it is only what a sentence seems to state
    rivals: tuple[str, ...] = ()  # what the reply may equally mean
    unlikely: tuple[str, ...] = ()  # what it could mean
    reply: str = ""  # as it was searched: its own turn, with what cannot be an answer blanked


def answer_lead(prefill: str) -> str:
    """The end of a prefill, if that announces the answer. The response is read as going on from it."""
    found = _LEAD.search(prefill)
    return found[0] if found else ""


def find_answer(reply: str, *, choices: Sequence[str] = (), question: str = "") -> Answer | None:
    """The final answer of a reply that has had its thinking removed, with its character offsets."""
    return _find_in_own_turn(reply, read_question(question, tuple(choices)))


@lru_cache(64)  # a verdict and a vote ask in turn
def _find_in_own_turn(reply: str, question: Question) -> Answer | None:
    text = own_text(reply)
    for start, asked, is_headed in next_questions(text):
        before = text[:start].rstrip()
        if found := _Search(before, question).answer():
            known = question.keys | {word.key for word in words_of(before[-MAX_PROSE:])}
            words = [word.key for word in words_of(asked) if word.key not in FUNCTION_WORDS]
            unknown = [key for key in words if key not in known]
            is_new = any(map(str.isdecimal, unknown)) or 2 * len(unknown) >= len(words) > 0
            if is_headed + found.is_marked + is_new >= 2:
                return found
    return _Search(text, question).answer()


class _Search:
    def __init__(self, text: str, question: Question) -> None:
        self.text, self.question = text, question
        self.context = f"{question.text[-300:]} {text[-MAX_PROSE:]}"
        self.foreign = is_foreign(self.context)

    def answer(self) -> Answer | None:
        boxes, markers = find_boxes(self.text), list(deque(_MARKER.finditer(self.text), 8))
        field = answer_field(self.text)
        last = max([0, *(start for start, _ in boxes[-1:]), *(marker.end() for marker in markers[-1:])])
        if field and (
            last <= field[1][1] or self.text.endswith(("}", "```")) and '":' in self.text[field[1][1] : last]
        ):
            found = self._in_field(*field)
        elif boxes:
            found = self._boxed(boxes, markers)
        elif self.question.options and len(self.text.rpartition("\n")[2].strip(" *()[].")) == 1:
            found = self._stated((self.text.rfind("\n") + 1, len(self.text)), True)
        else:
            found = self._marked(markers) or self._unmarked()
        if found is None:
            return None
        text, other = number_readings(found.text, self.context)
        rivals, unlikely = (
            tuple(number_readings(each, self.context)[0] for each in others)
            for others in (found.rivals, found.unlikely)
        )
        return replace(found, text=text, rivals=rivals, unlikely=(*unlikely, *filter(None, [other])), reply=self.text)

    def _in_field(self, value: str, span: Span) -> Answer | None:
        if not value.strip():
            return None
        if value != self.text[slice(*span)] and "\\boxed" not in value:  # it has escapes, or is a list
            return Answer(value.strip(), *span, span, True)
        inner = _Search(value, self.question)
        found = inner.answer() if "\\boxed" in value else inner._stated((0, len(value)), True)
        start = span[0] + max(0, self.text[slice(*span)].rfind(found.text)) if found else 0
        return found and replace(found, start=start, end=min(start + len(found.text), span[1]), statement=span)

    def _boxed(self, boxes: list[Span], markers: list[re.Match[str]]) -> Answer:
        run = last_boxes(self.text, boxes)
        span = run[0][0], run[-1][1]
        found = self._with_alternative(Answer(join_boxes(self.text, run, keep_or=True), *span, span, True))
        later = self._marked([marker for marker in markers if marker.start() > span[1] and marker["verb"]])
        is_revised = later and all(any(map(str.isdecimal, each.text)) for each in (found, later))
        return replace(found, rivals=(later.text,)) if later and is_revised else found

    def _with_alternative(self, found: Answer) -> Answer:
        """A hedge may stand outside the box or the sentence: "The answer is 3. Or maybe 4."."""
        link = _ALTERNATIVE.match(self.text, found.end)
        rest = link and trim(self.text, link.end(), sentence_end(self.text, link.end())[0], "*()")
        other = self._stated(rest, True) if rest else None
        if not rest or not other or other.start > rest[0] + 2 or len(self.text[other.end : rest[1]].split()) > 2:
            return found
        return replace(found, text=f"{found.text} or {other.text}", end=other.end, statement=(found.start, other.end))

    def _marked(self, markers: list[re.Match[str]]) -> Answer | None:
        """What the last marker gives, unless it heads the working."""
        for marker in reversed(markers):
            rest = trim(self.text, marker.end(), marker.end() + 2 * MAX_PROSE, "*`:")
            stop = sentence_end(self.text, rest[0]) if rest else (0, 0)
            span = trim(self.text, rest[0], stop[0]) if rest else None
            if span is None or self.text.startswith("?", stop[0]):
                continue
            sentence, after = self.text[slice(*span)], self.text[stop[1] : stop[1] + MAX_PROSE]
            if marker["terse"] and after.strip() and (isinstance(parse(sentence), Words) or _WORKING.match(sentence)):
                continue  # these also start headings and worked answers
            if sentence.endswith(":") or not _NO_VALUES.isdisjoint(word.key for word in words_of(sentence)[:2]):
                continue
            if found := self._stated(span, True):
                is_bare = not words_of(self.text, span[0], found.start) and not isinstance(parse(found.text), Words)
                is_bare = is_bare and len(self.text[found.end : span[1]].partition(",")[0].split()) <= 3
                is_listed = "   " in self.text[marker.end() : span[0]]  # under a number that was blanked
                if after.strip() and (is_listed or not is_bare):
                    if marker["preface"] or is_listed or _WORKING.match(sentence):
                        return None
                    if not (marker["verb"] or self.question.is_fact or _EXPLANATION.match(after)):
                        return self._against_conclusion(found, "final" in self.text[: marker.end()][-20:].lower())
                return self._with_alternative(found)
        return None

    def _against_conclusion(self, found: Answer, is_final: bool) -> Answer:
        """Of an answer that more numbers follow."""
        last = self._concluded()
        if last is None or last.start < found.end or not any(map(str.isdecimal, last.text)):
            return found
        first, closing = (self.text[slice(*each.statement)] for each in (found, last))
        if not is_final and (_INFERENCE.match(closing) or ("=" in first and "=" in closing)):
            return last
        return replace(found, rivals=(last.text,))

    def _unmarked(self) -> Answer | None:
        """A reply that recalls gives its answer first, and one that works it out gives it last."""
        text, question = self.text, self.question
        opening = [span for span in sentences(text, 0, MAX_PROSE) if not _PLEASANTRY.search(text[slice(*span)])]
        if not opening:
            return None
        first, ending = text[slice(*opening[0])], text[slice(*self._last_sentences()[-1])]
        found = self._stated(opening[0], False) if not _NO_CONCLUSION.search(first) else None
        if _SECOND_THOUGHTS.search(text, opening[0][1]) or _WORKING.match(first):
            return self._concluded()
        if found and isinstance(parse(found.text), bool):
            return found
        if found and question.options and found.start <= opening[0][0] + 3 and len(found.text) == 1:
            return self._opening_letter(found)
        if found and opening[1:] and text[found.start : found.end] == first.strip("*.! ") and "=" not in first:
            is_explained = _EXPLANATION.match(text, opening[1][0])  # it is all of the first sentence
            if is_explained or not _INFERENCE.match(ending):
                return found if is_explained or question.is_fact else self._against_conclusion(found, True)
        is_recalled = question.is_fact or not any(map(str.isdecimal, text[: 4 * MAX_PROSE]))
        if question.options or not is_recalled or _INFERENCE.match(ending) or "=" in text:
            return self._concluded()
        said = [
            each
            for span in opening
            if not _NO_CONCLUSION.search(text[slice(*span)]) and (each := self._stated(span, False))
        ]
        if question.kind in ("number", "date"):
            said = [each for each in said if not isinstance(parse(each.text), Words)] or said
        news = (each for each in said if any(word.key not in question.echoes for word in words_of(each.text)))
        return next(news, said[0] if said else None)

    def _opening_letter(self, found: Answer) -> Answer | None:
        """Of a reply that begins "B) ...", unless it goes on through the other options."""
        lines = (line.lstrip("(* ") for line in self.text[: 4 * MAX_PROSE].splitlines())
        last = self._concluded()
        if len({line[0] for line in lines if line[:1].isupper() and line[1:2] in (")", ".")}) > 1:
            return last
        return replace(found, rivals=(last.text,)) if last and len(last.text) == 1 and last.text.isupper() else found

    def _last_sentences(self) -> list[Span]:
        return sentences(self.text, max(0, len(self.text) - MAX_PROSE), len(self.text))[-4:] or [(0, 0)]

    def _concluded(self) -> Answer | None:
        """The last value or letter that a finished sentence states, or else the words of the last one."""
        in_words = None
        for span in reversed(self._last_sentences()):
            sentence = self.text[slice(*span)]
            if _PLEASANTRY.search(sentence):
                continue
            if _NO_CONCLUSION.search(sentence):
                return None if in_words is None or not self.question.is_fact else in_words
            found = self._stated(span, False)
            is_words = found is None or (isinstance(parse(found.text), Words) and not self._is_letter(found))
            if found and (
                not is_words
                or (in_words is None and self.question.kind in ("person", "name") and not self.question.options)
            ):
                return found
            in_words = in_words or found
        return in_words

    def _is_letter(self, found: Answer) -> bool:
        return bool(chosen_letters(self.text, *found.statement, len(self.question.options), False))

    def _stated(self, sentence: Span, is_marked: bool) -> Answer | None:
        """What one sentence gives: a choice, yes or no, a value, or words."""
        text, question, span = self.text, self.question, trim(self.text, *sentence)
        if span is None:
            return None
        is_sure = True
        if letters := chosen_letters(text, *span, len(question.options), is_marked):
            readings = letters[::-1]
            if text[readings[0][0]] != text[readings[-1][0]] and " or " in text[readings[-1][1] : readings[0][0]]:
                readings = [(letters[0][0], letters[-1][1])]
        elif (truth := _YES_OR_NO.match(text, *span)) and (question.kind != "number" or truth.end() == span[1]):
            readings = [truth.span(1)]
        elif question.kind == "order" or any(
            text[slice(*span)].casefold() == each.casefold().rstrip(".") for each in question.options
        ):
            readings = [span]
        elif not prose_words(text[slice(*span)]) and not values_in(text, *span, self.foreign):
            readings = [span]  # a symbol, a variable or brackets
        else:
            values, names = stated_values(text, *span, question, self.foreign), stated_names(text, *span, question)
            if values and not self._is_name(names[0], values[0], span):
                readings, is_sure = values, self.foreign
            elif (
                question.kind == "number"
                and not is_marked
                and not question.options
                and len(text[slice(*span)].split()) > 4
            ):
                return None  # a whole sentence must not win a vote
            else:
                readings = names
        first, *others = (text[start:end] for start, end in readings)
        rivals = tuple(others) if is_sure else ()
        return Answer(first, *readings[0], span, is_marked, rivals, () if is_sure else tuple(others)) if first else None

    def _is_name(self, name: Span, value: Span, sentence: Span) -> bool:
        """Whether a sentence that has both gives its words, and not its number."""
        question, words = self.question, words_of(self.text, *name)
        if question.kind in ("number", "date") or self.foreign or not words or value == sentence:
            return False
        is_capitalised = words[0].capital and words[-1].end - words[0].start > 1 and name != value
        if name[0] <= value[0] and value[1] <= name[1]:  # "Apollo 11", "10 Downing Street"
            is_titled = all(word.capital or word.key.isdecimal() or word.key in FUNCTION_WORDS for word in words)
            return (
                is_titled
                and isinstance(parse(self.text[slice(*name)]), Words)
                and any(word.capital and word.key not in FUNCTION_WORDS for word in words)
                and (question.is_fact or question.kind != "")
            )
        is_offered = words[0].key in question.offered and is_capitalised
        is_first = name[0] < value[0] and (
            question.is_fact or (question.kind == "name" and words[0].key in question.keys)
        )
        return is_offered or (is_capitalised and (question.kind == "person" or is_first))
