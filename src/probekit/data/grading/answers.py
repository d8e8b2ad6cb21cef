"""Finding the final answer in a reply. The grader, the votes and the `answer` pool all use `find_answer`.

It knows the question, and never the reference. So it works live, and the reference cannot sway a vote.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from probekit.data.grading.languages import ANSWER_WORDS, COPULAS, in_english, is_foreign
from probekit.data.grading.mentions import Mention, link_in
from probekit.data.grading.questions import Question, read_question
from probekit.data.grading.replies import answer_field, next_questions, searchable_text
from probekit.data.grading.statements import Candidate, Sentence
from probekit.data.grading.words import FUNCTION_WORDS, NEGATIONS, keys, sentence_end, sentences, word_set, words_of
from probekit.data.references import MAX_PROSE, Span, find_boxes, join_boxes, last_boxes, trim

_LEAD = re.compile(r"(?:\\boxed\{|<answer>|####|(?i:\banswer\b(?: is)?)[*:]*)[\s(*$]*\Z")
_MARKER = re.compile(
    r"(?P<terse>####|^A:)|<answer>|(?i:(?P<preface>(?:to (?:\w+ ){1,2}(?:the|our|an)(?: final)?|by[- ]step|detailed) )?"
    r"\b(?<!if the )(?<!long )(?:answers?(?: to [^\n.:]{1,40}?)?|(?:correct|right|best) (?:option|choice)s?)\*{0,2}"
    r"(?: (?P<verb>is|are|would be|will be|should be)\b(?! not\b):?| ?[:=])|^[#* ]{0,12}(?:final )?answer\*{0,2}$"
    rf"|(?<![a-z])(?:{'|'.join(ANSWER_WORDS)})(?: finale?| correcte?a?)?\*{{0,2}}"
    rf"(?: ?(?:{'|'.join(COPULAS)})(?![a-z]):?| ?[:=]))",
    re.M,
)
_WORKING = re.compile(
    r"\W*(?:step|let|okay|ok|hmm|to (?:answer|find|solve|calculate|determine)|we (?:need|know|start))\b"
    r"|\W*first,|.*:\W*$",
    re.I,
)
_EXPLANATION = re.compile(
    r"\W*(?:explanation|reason(?:ing)?|because|since|(?:this|that)(?: is|'s) because|here(?: is|'s) (?:how|why)|"
    r"(?:to )?(?:check|verify)|note)\b",
    re.I,
)
_AFTERWORD = re.compile(
    r"\n\n\W{0,6}(?:(?:note|check|verification)\W{0,3}:.*\Z|(?:explanation|here(?: is|'s) (?:how|why))\W{0,3}:)", re.I
)
_INFERENCE = re.compile(r"\W*(?:so|therefore|thus|hence|then|finally|in (?:conclusion|short|summary))\b", re.I)
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|correction|I mean|on second thought|scratch that)\b", re.I)
_NO_CONCLUSION = re.compile(
    r"(?:[-+/=,:;?]|\.\.\.|\b(?:and|then|so|but|or|the|an?|is|are|of|to|we|if|by|that|which))\**$"
    r"|(?i:^\W*(?:(?:now|so|first|next|then|ok|okay),? )?(?:try|let|let's|suppose|assume|consider)\b"
    r"|\b(?:we|you|I) (?:need|have) to (?:add|subtract|multiply|divide)\b(?!.*(?:=|\bget|\bis\b|\bgiv))"
    r"|\b(?:(?:that|this|it)(?: is|'s) (?:wrong|incorrect|not right|a mistake)|I (?:cannot|can't|give up)"
    r"|(?:don't|do not) know|not sure|no idea|hmm)\b(?!.* but ))"
)
_PLEASANTRY = re.compile(
    r"\b(?:hope (?:this|that|it|you)|let me know|feel free|thanks?(?: you| for)|anything else|would you like"
    r"|(?:great|good|easy|tricky|interesting) (?:question|one)|happy to help)\b|^\W*(?:sure|certainly|of course)\W*$",
    re.I,
)
_NO_VALUES = word_set("correct right follow below following")  # "The answer is correct."


@dataclass(frozen=True)
class Answer:
    text: str  # what `start:end` says, with its parts joined and its number as English writes it
    start: int
    end: int
    statement: Span  # the box, the field or the sentence that gives it
    is_marked: bool  # or else it is only what a sentence seems to state
    rivals: tuple[str, ...]  # what the reply may equally mean
    unlikely: tuple[str, ...]  # what it could mean
    reply: str  # as it was searched: see `searchable_text`


def answer_lead(prefill: str) -> str:
    """The end of a prefill, if that announces the answer. The response is read as going on from it."""
    found = _LEAD.search(prefill)
    return found[0] if found else ""


def find_answer(reply: str, *, choices: Sequence[str] = (), question: str = "") -> Answer | None:
    """The final answer of a reply that has had its thinking removed, with its character offsets."""
    return _find_in_first_turn(reply, read_question(question, tuple(choices)))


@lru_cache(64)  # a verdict and a vote ask in turn
def _find_in_first_turn(reply: str, question: Question) -> Answer | None:
    """A base model may answer, and then go on to a question of its own."""
    text = searchable_text(reply, question.text)
    for start, label, asked in islice(next_questions(text), 3):
        found = _Search(text[:start].rstrip(), question).answer()
        if not found and label.endswith(" 1"):
            break  # it numbers the parts of its own working
        known = question.keys | {word.key for word in words_of(text, max(0, start - MAX_PROSE), start)}
        words = [word.key for word in words_of(asked) if word.key not in FUNCTION_WORDS]
        unknown = [key for key in words if key not in known]
        is_new = any(map(str.isdecimal, unknown)) or 2 * len(unknown) >= len(words) > 0
        if found and bool(label) + found.is_marked + is_new >= 2:
            return found
    return _Search(text, question).answer()


class _Search:
    def __init__(self, text: str, question: Question) -> None:
        self.text, self.question = text, question
        ending = text[-MAX_PROSE:]
        is_translated = is_foreign(ending) and any(each.isalpha() and each > "\u03ff" for each in ending)
        self.context = ending if is_translated else f"{question.text[-300:]} {ending}"
        self.foreign = is_foreign(self.context)
        self._candidates: dict[tuple[Span, bool], Candidate] = {}

    def answer(self) -> Answer | None:
        text = self.text
        boxes, markers, field = find_boxes(text), list(deque(_MARKER.finditer(text), 8)), answer_field(text)
        last = max([0, *(start for start, _ in boxes[-1:]), *(marker.end() for marker in markers[-1:])])
        if field and (last <= field[1][1] or (text.endswith(("}", "```")) and '":' in text[field[1][1] : last])):
            found = self._in_field(*field)
        elif boxes:
            found = self._boxed(boxes, markers)
        else:
            found = self._marked(markers) or self._before_afterword() or self._unmarked()
        if found is None:
            return None
        found = self._against_second_thoughts(found)
        said, other_value = in_english(found.best.text, self.context)
        rivals = tuple(in_english(each.text, self.context)[0] for each in found.rivals)
        unlikely = [in_english(each.text, self.context)[0] for each in found.unlikely]
        unlikely += [other_value] if other_value else []
        unlikely += [said[2:]] if said.startswith("- ") else []  # a bullet, or a minus sign
        start, end = found.best.start, found.best.end
        return Answer(said, start, end, found.statement, found.is_marked, rivals, tuple(unlikely), text)

    def _read(self, sentence: Span, is_marked: bool) -> Candidate | None:
        span = trim(self.text, *sentence)
        if not span:
            return None
        if (span, is_marked) not in self._candidates:
            read = Sentence(self.text, span, self.question, self.foreign, is_marked)
            self._candidates[span, is_marked] = read.candidate()
        return self._candidates[span, is_marked]

    def _in_field(self, value: str, span: Span) -> Candidate | None:
        if value == self.text[slice(*span)] and "\\boxed" not in value:
            return self._read((span[0], min(span[1], span[0] + MAX_PROSE)), True)
        boxes = find_boxes(value)  # it has escapes or a box, or is a list
        said = join_boxes(value, last_boxes(value, boxes)) if boxes else value.strip()
        return Candidate("value", Mention(*span, (said,)), span) if said else None

    def _boxed(self, boxes: list[Span], markers: list[re.Match[str]]) -> Candidate:
        run = last_boxes(self.text, boxes)
        span = run[0][0], run[-1][1]
        found = Candidate("value", Mention(*span, (join_boxes(self.text, run, keep_or=True),)), span)
        later = self._marked([marker for marker in markers if marker.start() > span[1] and marker["verb"]])
        if later and all(any(map(str.isdecimal, each.best.text)) for each in (found, later)):
            return found.against(later)
        return self._with_alternative(found, self.text.find("}", span[1]) + 1 or span[1])

    def _with_alternative(self, found: Candidate, end: int) -> Candidate:
        """A hedge may stand outside the box or the sentence: "The answer is 3. Or maybe 4."."""
        other = next((self._read(each, True) for each in sentences(self.text, end, end + 8)), None)
        if other is None or other.kind == "words" or other.best.is_computed or other.best.text.endswith("{"):
            return found
        goes_on = len(words_of(self.text, other.best.end, other.statement[1])) > 2
        if goes_on or link_in(self.text[end : other.best.start]) != "or":
            return found
        return Candidate(other.kind, found.best.joined(other.best, "or"), (found.best.start, other.best.end))

    def _marked(self, markers: list[re.Match[str]]) -> Candidate | None:
        """What the last marker gives, unless it heads the working."""
        text = self.text
        if self.question.options and len(text.rpartition("\n")[2].strip(" *()[].")) == 1:
            return self._read((text.rfind("\n") + 1, len(text)), True)  # a last line that is one letter
        for marker in reversed(markers):
            start = (trim(text, marker.end(), marker.end() + MAX_PROSE, "*`:") or (len(text),))[0]
            end, after = self._statement_end(start)
            found, sentence, rest = self._read((start, end), True), text[start:end], text[after : after + MAX_PROSE]
            is_empty = sentence.endswith(":") or _NO_VALUES.intersection(word.key for word in words_of(sentence)[:2])
            if not found or is_empty or (text.startswith("?", end) and found.kind != "letter"):
                continue
            kind, best = found.kind, found.best
            is_bare = kind != "words" and not words_of(text, start, best.start)
            is_bare = is_bare and len(text[best.end : end].partition(",")[0].split()) <= 3
            is_listed = "\n  " in text[marker.end() : start] and kind != "letter"  # under a number that was blanked
            if rest.strip() and (is_listed or not is_bare):
                if marker["terse"] and (kind != "words" or "\n" in rest.strip() or marker[0] == "####"):
                    continue  # these also start headings and worked answers
                if marker["preface"] or is_listed or _WORKING.match(sentence):
                    return None
                is_named = kind == "words" and self.question.is_fact
                if not (marker["verb"] or is_named or _EXPLANATION.match(rest)):
                    return self._against_conclusion(found, "final" in text[: marker.end()][-20:].lower())
            return self._with_alternative(found, after)
        return None

    def _statement_end(self, start: int) -> Span:
        """That of its sentence, or of a list of options that stand one to a line."""
        end = start
        for line in self.text[start : start + MAX_PROSE].splitlines(keepends=True):
            if line.strip("-*( ")[1:].strip(").:* \n") not in self.question.options:
                break
            end += len(line)
        stop = sentence_end(self.text, start)
        return (end, end) if end > stop[1] else stop

    def _against_conclusion(self, found: Candidate, is_final: bool) -> Candidate:
        """Of an answer that more numbers follow."""
        last = self._concluded()
        if last is None or last.kind != "value" or last.statement[0] < found.statement[1]:
            return found
        first, closing = (self.text[slice(*each.statement)] for each in (found, last))
        goes_on = _INFERENCE.match(closing) or ("=" in first and "=" in closing)
        return last if goes_on and not is_final else found.against(last)

    def _against_second_thoughts(self, found: Candidate) -> Candidate:
        """As in "The answer is 20. Wait, no, it's 18."."""
        later = [start for start, _ in self._ending() if start >= found.statement[1]]
        if not any(_SECOND_THOUGHTS.match(self.text, start) for start in later):
            return found
        last = self._concluded()
        is_new = last and last.statement[0] >= later[0] and last.kind == found.kind
        return found.against(last) if last and is_new else found

    def _before_afterword(self) -> Candidate | None:
        """A result that only a note, a check or an explanation follows."""
        afterword = _AFTERWORD.search(self.text)
        found = _Search(self.text[: afterword.start()], self.question)._concluded() if afterword else None
        if found is None or found.kind != "value" or self._is_inferred():
            return None
        return None if self.question.has_first_word(found.best.text) else found

    def _is_inferred(self) -> bool:
        return any(_INFERENCE.match(self.text, start) for start, _ in self._ending()[-1:])

    def _unmarked(self) -> Candidate | None:
        """A reply that recalls gives its answer first, and one that works it out gives it last."""
        text, question = self.text, self.question
        opening = self._sentences(0, MAX_PROSE)[:8]
        said = list(filter(None, (self._read(each, False) for each in opening if not self._is_open(each))))
        if not said or _WORKING.match(text[slice(*opening[0])]) or _SECOND_THOUGHTS.search(text, opening[0][1]):
            return self._concluded()
        first, is_inferred = said[0], self._is_inferred()
        opens = first.statement[0] < opening[0][1] and not words_of(text, first.statement[0], first.best.start)
        if opens and first.kind == "letter":
            return self._after_opening_letter(said)
        if opens and first.kind != "words":
            is_alone = first.best.end == first.statement[1] and not first.best.is_computed
            if first.kind == "truth" or (is_alone and opening[1:] and _EXPLANATION.match(text, opening[1][0])):
                return first
            if is_alone and not is_inferred and not question.is_fact:
                return self._against_conclusion(first, True)
        is_recalled = question.is_fact or not any(map(str.isdecimal, text[: 4 * MAX_PROSE]))
        if question.options or not is_recalled or is_inferred or "=" in text:
            return self._concluded()
        if question.kind in ("number", "date"):
            said = [each for each in said if each.kind == "value"] or said
        if said[1:] and not NEGATIONS.isdisjoint(keys(first.best.text)) and text.startswith("It", said[1].statement[0]):
            said = said[1:]  # "It's not Sydney. It's Canberra."
        news = (each for each in said if any(word.key not in question.echoes for word in words_of(each.best.text)))
        return self._unless_a_remark(next(news, said[0]))

    def _after_opening_letter(self, said: list[Candidate]) -> Candidate | None:
        """That letter is the answer, unless the reply goes on through the other options."""
        last = self._concluded()
        if len({each.best.text for each in said if each.kind == "letter"}) > 2:
            return last
        if last and last.kind == "letter" and (self._is_inferred() or not last.best.parts[1:]):
            return said[0].against(last)
        return said[0]

    def _sentences(self, start: int, end: int) -> list[Span]:
        return [span for span in sentences(self.text, start, end) if not _PLEASANTRY.search(self.text[slice(*span)])]

    def _ending(self) -> list[Span]:
        return self._sentences(max(0, len(self.text) - MAX_PROSE), len(self.text))[-4:]

    def _is_open(self, sentence: Span) -> bool:
        return bool(_NO_CONCLUSION.search(self.text[slice(*sentence)]))

    def _concluded(self) -> Candidate | None:
        """The last value or letter that a finished sentence states, or else the words of the last one."""
        in_words = None
        for span in reversed(self._ending()):
            if self._is_open(span):
                return in_words if self.question.is_fact else None
            found = self._read(span, False)
            wants_words = self.question.kind in ("person", "name", "order") and not self.question.options
            if found and _INFERENCE.match(self.text, span[0]) and self._names_an_option(found):
                return found
            if found and (found.kind != "words" or (wants_words and not in_words)):
                return found
            in_words = in_words or found
        return in_words and self._unless_a_remark(in_words)

    def _names_an_option(self, found: Candidate) -> bool:
        return any(keys(option) == keys(found.best.text) for option in self.question.options)

    def _unless_a_remark(self, found: Candidate) -> Candidate | None:
        """A few words may stand where a number was asked for. A whole sentence must not win a vote."""
        is_remark = found.kind == "words" and len(words_of(self.text, *found.statement)) > 4
        return None if is_remark and self.question.kind == "number" and not self.question.options else found
