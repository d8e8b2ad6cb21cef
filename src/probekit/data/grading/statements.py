"""What one sentence gives as its answer: a choice, yes or no, a value, a name, or words."""

import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Literal, NamedTuple

from probekit.data.choices import letters_of
from probekit.data.grading import mentions
from probekit.data.grading.mentions import PARTICLES, Mention
from probekit.data.grading.questions import YEAR, Question
from probekit.data.grading.values import Number, is_words, parse, prose_words
from probekit.data.grading.words import ARTICLES, COPULAS, FUNCTION_WORDS, NEGATIONS, Word, keys, word_set, words_of
from probekit.data.references import MATH, Span

Kind = Literal["letter", "truth", "value", "words"]
_YES_OR_NO = re.compile(
    r"(?:(?:so|therefore),? )?(?:(?:it|that|this|the (?:statement|claim)) is )?"
    r"[\s*\"(]*(yes|no|true|false)(?:(?:,? or(?: maybe)? | and |/)(yes|no|true|false))?"
    r"(?:[*\")]*(?:$|[,.:;!\n]| [-(—]| because| since)|(?<=yes) (?=it|he|she|they)\b)",
    re.I,
)
_VERDICT = re.compile(
    r"[)*]* (?:is|are) (?:the )?(?:(not|wrong|incorrect|false)|correct|right|best|answer)\b(?! (?:that|in|about)\b)"
)
# The words that stand before a letter.
_CHOOSING = COPULAS | word_set("option choice letter choose pick select with so either both la or maybe perhaps")
_REJECTING = word_set("not than unlike except out eliminate because since whereas while")
_CIRCUMSTANCES = word_set("after before because since when if given while although though once whereas unless")
_DESCRIPTIONS = word_set("who whose where which that to")
_CLAUSE_OPENERS = _DESCRIPTIONS | ARTICLES | word_set("not with of as however")  # after a comma
_RESUMES = word_set("is are was were equal give leave so and but")  # the main clause
_VERBS = _RESUMES - {"so", "and", "but"} | word_set(
    "be has have had get got leaving make cost need pay take total come"
)
_PREPOSITIONS = word_set("of in for from on over per than among into by at with not the all these those")
_OPERATIONS = word_set("plus minus squared cubed factorial halve third fourth fifth tenth")  # as keys of their plurals
_NATIONALITY = re.compile(r"[A-Z][a-z]+(?:ish|an|ese|ch) [a-z]")
_LIST_LEAD = re.compile(r".*(?::|\b(?:list|order|words) (?:is|are)) +")
_ASKS_FOR_LEAST = re.compile(r"\b(?:least|minim|smallest|fewest|lowest|need|must|require|should|have to)", re.I)
_AT_MOST = ("or less", "or fewer", "or lower")
_FILLERS = word_set("about only now exactly approximately us to left with of up")  # between a verb and its value


class Candidate(NamedTuple):
    """What one box, field or sentence gives."""

    kind: Kind
    best: Mention
    statement: Span
    is_marked: bool = True  # or else it is only what a sentence seems to state
    rivals: tuple[Mention, ...] = ()  # what may equally be meant
    unlikely: tuple[Mention, ...] = ()  # what could be meant

    def against(self, other: "Candidate") -> "Candidate":
        return self._replace(rivals=(other.best,))


class Sentence:
    def __init__(self, text: str, span: Span, question: Question, foreign: bool, is_marked: bool) -> None:
        self.text, self.span, self.question, self.foreign, self.is_marked = text, span, question, foreign, is_marked
        self.whole, self.words = Mention.at(text, *span), words_of(text, *span)
        self._keys = [word.key for word in self.words]

    def candidate(self) -> Candidate:
        said, options = self.whole.text, self.question.options
        if len(said) > 1 and said.casefold() in (each.casefold().rstrip(".") for each in options):
            return self._gives("words", self.whole)
        if letter := self._letter():
            return self._gives("letter", letter)
        truth = _YES_OR_NO.match(self.text, *self.span)
        if truth and (self.question.kind != "number" or truth.end() == self.span[1]):
            parts = tuple(filter(None, truth.groups()))
            return self._gives("truth", Mention(truth.start(1), truth.end(len(parts)), parts, "or"))
        if self._is_word_list():
            lead = _LIST_LEAD.match(self.text, *self.span)
            return self._gives("words", Mention.at(self.text, lead.end(), self.span[1]) if lead else self.whole)
        if not prose_words(said) and not is_words(said) and len(MATH.findall(said)) <= 1:
            formula = MATH.fullmatch(self.text, *self.span)
            span = formula.span(formula.lastindex or 0) if formula else self.span
            if formula or not self._asides or "=" not in said:
                return self._gives("value", mentions.result_of(self.text, *span))
        value, name = self._value(), self._name()
        return name if value is None or self._prefers(name.best, value.best) else value

    def _gives(self, kind: Kind, best: Mention, **doubts: tuple[Mention, ...]) -> Candidate:
        return Candidate(kind, best, self.span, self.is_marked, **doubts)

    def _before(self, mention: Mention) -> list[str]:
        return ["", *self._keys[: bisect_right(self.words, mention.start, key=attrgetter("end"))]]

    def _after(self, mention: Mention) -> list[str]:
        return [*self._keys[bisect_left(self.words, mention.end, key=attrgetter("start")) :], ""]

    def _is_word_list(self) -> bool:
        is_given = len(self.words) > 2 and all(word.key in self.question.keys for word in self.words)
        return self.question.kind == "order" or (is_given and self.whole.text.islower() and not self._values)

    def _letter(self) -> Mention | None:
        """The last that it puts forward, unless one opens a marked answer or is called correct."""
        options, chosen = self.question.options, None
        is_spelt = len(self.words) == 1 or (self.is_marked and self.whole.text.islower())  # "ACD", "a, c"
        if options and is_spelt and letters_of(self.whole.text, len(options)):
            return Mention.at(self.text, self.words[0].start, self.words[-1].end)
        for each in mentions.letters(self.text, *self.span, options):
            before, after = self._before(each), self.text[each.end : self.span[1]]
            verdict = _VERDICT.match(after)
            cue = before[-2:] if before[-1] in ("option", "choice") else before[-1:]
            if _REJECTING.intersection(cue) or (verdict and verdict[1]):
                continue
            is_article = each.text in "AI" and after[:1] == " " and after[:3] != " - "
            is_article = is_article and self._after(each)[0] not in ("is", "because", "since")
            is_cued = verdict or before[-1] in _CHOOSING or not before[-1].isascii() or len(before) == 1
            is_call = len(before) > 1 and self.text[max(0, each.start - 2)].isalpha()  # P(A)
            is_labelled = before[-1] in ("option", "choice") or (after[:1] == ")" and not is_call)
            if is_labelled or (options and is_cued and not is_article):
                if verdict or (self.is_marked and len(before) == 1):
                    return each
                chosen = each
        return chosen

    @cached_property
    def _values(self) -> list[Mention]:
        found = [each for each in mentions.values(self.text, *self.span, self.foreign) if self._is_a_value(each)]
        dates = [each for each in found if YEAR.search(each.text)] if self.question.kind == "date" else []
        return dates or found

    def _is_a_value(self, mention: Mention) -> bool:
        """Not one that is denied, is only a bound, or is operated on. One in words may be a pronoun or in a name."""
        before, following = self._before(mention), self._after(mention)[0]
        if before[-1] in ("not", "plus", "minus", "twice") or following in _OPERATIONS or before[1:] == ["before"]:
            return False
        if " ".join(before[-2:]) in ("root of", "half of") or self._is_a_bound(mention):
            return False
        if not (mention.text[0].isalpha() and isinstance(parse(mention.text), Number) and mention.text.isascii()):
            return True
        if len(before) == 1:
            return self.question.kind == "number" or following in _CIRCUMSTANCES | {"", "or", "and"}
        is_listed = before[-1] in ("or", "and") and before[-2].isdecimal()
        is_counted = following in self.question.topic
        return not mention.text.istitle() and (is_counted or self._follows_a_verb(mention) or is_listed)

    def _is_a_bound(self, mention: Mention) -> bool:
        """But "at least 10" answers a question that asks for the least, or for what is needed."""
        before, after = self._before(mention), self._after(mention)
        lead, tail = " ".join(before[-2:]), " ".join(after[:2])
        if lead == "at least" or tail in ("or more", "or greater", "or higher"):
            return not _ASKS_FOR_LEAST.search(self.question.asking)
        if before[-1] in ("over", "under", "above", "below"):
            return before[-2] in COPULAS | {"", "just"}
        return lead in ("more than", "less than", "greater than", "fewer than", "at most") or tail in _AT_MOST

    def _follows_a_verb(self, mention: Mention) -> bool:
        before = [key for key in self._before(mention) if key not in _FILLERS]
        is_rate = before[-3:-2] == ["take"] and before[-2].isdecimal()  # "It takes 3 painters 8 hours"
        return is_rate or before[-1] in _VERBS | {"add", "'s"}

    def _follows_a_preposition(self, mention: Mention) -> bool:
        """But "a speed of 2" states its value."""
        before = self._before(mention)
        return before[-1] in _PREPOSITIONS and before[-3::2] != ["a", "of"]

    @cached_property
    def _asides(self) -> list[Span]:
        """The clauses that give a circumstance, a purpose or a description: "after giving away 3", "to have 12"."""
        found = []
        first = next((each.end for each in self._values if self._before(each)[-1] != "the"), self.span[1])
        for index, (word, following) in enumerate(pairwise(self.words)):
            is_late = first <= word.start
            # "Add 3 and 4 to get 7" and "3 bags of 4, which is 12" lead to the result.
            leads_on = word.key in ("to", "which") and following.key in _VERBS - {"has", "have", "pay"}
            is_result = leads_on and "than" not in self._keys[index:]
            is_verb = word.key != "to" or (following.key.isalpha() and following.key not in ARTICLES | _FILLERS)
            is_placed = is_late or (word.key, index) == ("to", 0)
            describes = word.key in _DESCRIPTIONS and is_verb and is_placed and not is_result
            is_remark = is_late and ((word.gap == "(" and word.key != "or") or (word.gap, word.key) == (",", "as"))
            if word.key in _CIRCUMSTANCES or describes or is_remark:
                resumes = _RESUMES if describes else {"so"}
                later = (each for each in self.words[index + 2 :] if each.gap[:1] in (*",;:)",) or each.key in resumes)
                end = next((each.start for each in later), self.span[1])
                computes = "=" in self.text[word.start : end] and "=" not in self.text[self.span[0] : word.start]
                if not (describes and computes):
                    found.append((word.start - 1, end))
        return found

    def _value(self) -> Candidate | None:
        """Outside any aside: the one in bold or computed, or else a new one that a verb leads to."""
        main = [each for each in self._values if not any(low <= each.start < high for low, high in self._asides)]
        lists = mentions.as_lists(self.text, main or self._values, label_words=1)
        if any(each.parts[1:] and self._is_two_clauses(each) for each in lists):
            lists = main or self._values
        stressed = [each for each in lists if self.text.count("**", self.span[0], each.start) % 2]
        computed = [each for each in lists if each.is_computed]
        if len(stressed) == 1 or computed:
            return self._gives("value", stressed[0] if len(stressed) == 1 else computed[-1])
        new = [each for each in lists if not self.question.has_first_word(each.text)]
        if self.foreign:  # with no grammar to go by
            return self._gives("value", (new or lists)[-1], rivals=tuple((new or lists)[:-1])) if lists else None
        counted = [each for each in new if self._after(each)[0] in self.question.topic]
        stated = [each for each in reversed(lists) if self._follows_a_verb(each)]
        stated += [each for each in lists if not self._follows_a_preposition(each)]
        ranked = [*counted, *new] if self.question.is_fact else [each for each in stated if each in new]
        best = next(iter([*ranked, *stated, *reversed(lists)]), None)
        return self._gives("value", best, unlikely=tuple(each for each in new if each != best)) if best else None

    def _is_two_clauses(self, listed: Mention) -> bool:
        """As in "On day 3, 12 birds came" and "It is 12, and 5 are left"."""
        is_stated = self._before(listed)[-1] in _VERBS | {"", "either", "between"}
        opens = not is_stated and "," in self.text[listed.start : listed.end]
        return listed.link != "or" and (opens or self._after(listed)[0] in COPULAS)

    def _name(self) -> Candidate:
        """The words that answer, without those that restate the question. A denial is kept whole."""
        question, (words, rest) = self.question, self._clauses(self.words)
        new = [word for word in words if word.key not in question.echoes]
        is_short = len(self.words) <= 4 and FUNCTION_WORDS.isdisjoint(word.key for word in words) and not rest
        names = [each for each in mentions.names(self.text, words, question) if self._is_a_name(each)]
        is_one_phrase = is_short and not any(word.gap in (",", ":", "—") for word in words)
        if self._is_denial(words) or is_one_phrase or not (new or names):
            last = [word for word in self.words if word.key not in FUNCTION_WORDS][-1:] * (not new and not is_short)
            return self._gives("words", Mention.at(self.text, last[0].start, last[0].end) if last else self.whole)
        if names[1:] and self._before(names[0])[-1] in ARTICLES and _NATIONALITY.match(self.text, names[0].start):
            names = names[1:]  # "the English novelist George Orwell"
        placed = [each for each in names if ARTICLES.issuperset(self._before(each)[1:])]
        placed += [each for each in names if self._is_complement(each)]
        is_sought = question.kind in ("person", "name") or question.offered
        placed += [each for each in names if is_sought or not new or each.start <= new[0].start]
        best = placed[0] if placed else self._predicate(words, new)
        # "Paris is smaller than Lyon" may answer either way, and so may "Paris is big, but the capital is Lyon".
        is_reworded = not all(word.capital for word in new)
        rivals = [
            each for each in names if is_reworded and each != best and words_of(each.text)[0].key in question.offered
        ]
        if rest and rest[0].key in ("but", "however"):
            later = mentions.names(self.text, rest, question)
            rivals += (each for each in later if self._is_complement(each) or self._before(each)[-1] == "but")
        return self._gives("words", best, rivals=tuple(rivals))

    def _predicate(self, words: list[Word], new: list[Word]) -> Mention:
        """The new words, or only those after the verb if the subject is the question's: "A ripe banana is yellow"."""
        verb = next((word.start for word in words if word.key in COPULAS), 0)
        is_echo = any(word.start < verb and word.key in self.question.topic for word in words)
        offered = [word for word in new if word.key in self.question.offered]
        new = offered or [word for word in new if is_echo and word.start > verb] or new
        return Mention.at(self.text, new[0].start, new[-1].end)

    def _is_a_name(self, mention: Mention) -> bool:
        """Any word has a capital at the start of a sentence. It is a name if a verb or a mark follows."""
        before, after = self._before(mention), self._after(mention)
        if before[-3::2] == ["a", "of"] or (after[0] == "'s" and after[1] not in FUNCTION_WORDS | {""}):
            return False  # "a pupil of Titian", "Titian's pupil"
        if len(self.words) < 2 or (mention.start, mention.end) != self.words[0][1:3]:
            return True
        following = self.words[1]
        is_verb = following.key.endswith("ed") and not following.gap
        is_subject = following.key in self.question.echoes - {"or", "and", "of"} or is_verb
        is_asked = self.question.kind == "person" or self.words[0].key in self.question.offered
        is_set_off = following.key in self.question.echoes if following.gap == "," else following.gap not in ("", "-")
        return is_subject or is_asked or is_set_off

    def _is_complement(self, mention: Mention) -> bool:
        return [key for key in self._before(mention) if key not in ARTICLES | {"either", "actually"}][-1] in COPULAS

    def _is_denial(self, words: list[Word]) -> bool:
        is_past = any(each in self.whole.text.lower() for each in ("no longer", "used to be"))
        plain = (word.key for index, word in enumerate(words) if not (word.capital and index))
        return is_past or not (NEGATIONS - self.question.echoes).isdisjoint(plain)

    def _clauses(self, words: list[Word]) -> tuple[list[Word], list[Word]]:
        """The main one, and what follows it, as in "Lyon, which is south of Paris". Of "not X but Y", it is Y."""
        for index, word in enumerate(words):
            before = [each.key for each in words[:index]]
            if word.key == "but" and not NEGATIONS.isdisjoint(before):
                return self._clauses(words[index + 1 :])[0], []
            after_comma = "," in word.gap and word.key in _CLAUSE_OPENERS
            opens = after_comma or word.gap[-1:] in ("(", ";") or word.key in ("but", "because", "whereas", "although")
            is_hedge = not {"or", "could", "might"}.isdisjoint(each.key for each in words[index : index + 3])
            has_answer = not self.question.echoes.issuperset(before) and before[0] not in ("of", "in", "between")
            if opens and has_answer and not is_hedge and NEGATIONS.isdisjoint(before):
                return words[:index], words[index:]
        return words, []

    def _prefers(self, name: Mention, value: Mention) -> bool:
        """Whether a sentence that has both gives its words, and not its number."""
        question, words = self.question, words_of(name.text)
        if question.kind in ("number", "date") or self.foreign or not is_words(name.text):
            return False
        if not all(word.capital or word.key.isdecimal() or word.key in FUNCTION_WORDS | PARTICLES for word in words):
            is_offered = question.offered & set(keys(name.text)) and not question.offered & set(keys(value.text))
            return bool(is_offered) or (question.is_fact and question.keys.issuperset(keys(value.text)))
        if name.start <= value.start < name.end:  # "Apollo 11", "10 Downing Street"
            return question.is_fact or question.kind != ""
        is_sought = question.kind == "name" or bool(question.offered)
        is_given = is_sought and question.keys.issuperset(keys(name.text)[:1])
        comes_first = name.start < value.start and (question.is_fact or is_given)
        return question.kind == "person" or comes_first or (question.is_fact and is_sought)
