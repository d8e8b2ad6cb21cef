"""Short answers in words: the sentence that gives one, the name in it, and whether it affirms an accepted answer."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from probekit.grading.answers import sentences
from probekit.grading.languages import UNSPACED
from probekit.grading.values import NUMBER, NUMBER_WORDS
from probekit.grading.verifier import Undecided


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_FEW = 6  # accepted answers; of a longer list, any word is part of one
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTHS = frozenset(_MONTHS)
_SHORT_MONTHS = {month[:3]: month for month in _MONTHS} | {"sept": "september"}
_ARTICLES = _set("a an the")
_COPULAS = _set("is are was were be been s ist est es é è это")
_FUNCTION_WORDS = _COPULAS | _set(
    "of in on at by to from for with as and or but than that which who whose where when it its this these those he she "
    "they his her their we you has have had do does did will would can could should must also only both during since "
    "between about around approximately probably likely certainly definitely actually indeed clearly simply just so "
    "therefore thus hence answer correct think believe say m ve d called named known found located made played written "
    "sung won born built held set native yes sure well course because then first originally currently"
)
_NEGATIONS = _set("not t never neither nor cannot except unlike rather instead nicht kein keine pas não non не ni")
_DENIALS = _set("not t never no wrong incorrect false nicht")  # as in "Paris is not"
_COMPARISONS = _set("than near beside outside versus vs like unless if whether")
_LEAD_INS = _set("in on at by about around approximately")  # of an accepted date or number
_DIRECTIONS = _set("north south east west northern southern eastern western non anti ex half great")
_TITLES = _set(
    "president sir dame dr mr mrs ms king queen prince princess lord lady pope saint st general emperor mount mt"
)
_FEATURES = _set("lake river ocean sea island desert mountain")  # before or after a name
_TOKEN = re.compile(
    rf"[{UNSPACED}]|\d+(?:[.,]\d+)+|(?:(?![{UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0dff])+(?:\+\+|#)?"
)
_PRONOUN = re.compile(r"[Ii](?:'| (?:think|believe|am|would|do|don|was|have|can|cannot|guess|know|mean|say)\b)")
_ISO_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b")
_INITIALS = re.compile(r"\b(?:[A-Za-z]\. ?)+[A-Za-z](?:\.|$)")  # U.S.
_UNSPACED_NEGATION = re.compile("不是|并非|並非|而非|ではな|ではあり|じゃな|ไม่ใช่")
_SMALL_TALK = _set("more less great good question thank asking easy happy help hope")
_ASKS_WHEN = re.compile(r"^\W*(?:\w+: )?when\b|\b(?:what|which) year", re.I)
_ASKS_WHO = re.compile(
    r"^\W*(?:\w+: )?who\b|\bwho (?:is|was)\b|\bwhom?\W*$|\b(?:which|what) (?:\w+ ){0,2}"
    r"(?:president|author|writer|novelist|poet|artist|painter|composer|singer|actor|actress|scientist|player)\b",
    re.I,
)
_DOUBTED = re.compile(r"\b(?:doubt|unlikely|no longer|no (?:evidence|proof|record)|used to be|formerly|mistaken)", re.I)
_YEAR = re.compile(r"1\d{3}|20\d\d")
_ASIDE = re.compile(r", (?:which|who|whose|where|an?|but|while|though|although|not)\b|;| but | because | whereas ")
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|correction|I mean|on second thought|scratch that)\b", re.I)
_CONCLUDES = re.compile(r"\W*(?:so|therefore|thus|hence|in (?:conclusion|short|summary)|that (?:is|would be))\b", re.I)
_PREAMBLE = re.compile(
    r"\W*(?:let|first,|step|to (?:answer|find|determine)|we need|okay|ok|hmm)\b|.*[:?=]\W*$|.*=", re.I
)


@dataclass(frozen=True)
class _Word:
    key: str
    start: int
    end: int
    capital: bool
    gap: str  # the punctuation before it, and any article


def _key(word: str) -> str:
    """Without letter case, Latin accents or a plural's s. Numbers and ordinals become digits."""
    word = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word.casefold()))
    word = re.sub(r"(?<=\d)(?:st|nd|rd|th)$|(?<=\d),(?=\d{3})", "", NUMBER_WORDS.get(word, word))
    word = _SHORT_MONTHS.get(word) or unicodedata.normalize("NFC", word)
    word = re.sub("(?<=..)(?:입니다|이다|이에요|예요|은|는)$", "", word)  # Korean joins these to a name
    return word if word in _FUNCTION_WORDS else re.sub(r"(?<=[a-z]{2}[a-hj-rtv-z])s$", "", word)


def without_initials(text: str) -> str:
    """Without the dots of A. A. Milne and Dec. 14, which end no sentence, and with 1776-07-04 in words."""

    def joined(dots: re.Match[str]) -> str:
        goes_on = dots[2].casefold() not in _FUNCTION_WORDS | _ARTICLES | {"i", "no", "wait"} or dots[2].islower()
        return f"{re.sub('[. ]', '', dots[1])} " if goes_on else dots[0]

    text = re.sub(rf"(?i)\b({'|'.join(_SHORT_MONTHS)})\. (?=\d)", r"\1 ", text)
    text = _ISO_DATE.sub(lambda date: f"{int(date[3])} {_MONTHS[int(date[2]) - 1].title()} {date[1]}", text)
    return re.sub(r"\b((?:[A-Z]\. ?){1,5}+)(?=([A-Za-z]+))", joined, text)


def _words(text: str) -> list[_Word]:
    words, end = list[_Word](), 0
    text = _INITIALS.sub(lambda dots: re.sub("[. ]", "", dots[0]).ljust(len(dots[0])), text)
    text = re.sub(r"(?<=\w)&(?=\w)|(?<= )&(?= )", " ", text)
    for match in _TOKEN.finditer(text):
        is_letter = match[0] == "A" and words and not text[end : match.start()].strip()  # vitamin A
        if match[0].casefold() not in _ARTICLES or is_letter:
            gap = re.sub(r'[\s*_`"]', "", text[end : match.start()])
            key = "we" if _PRONOUN.match(text, match.start()) else _key(match[0])  # not the I of Edward I
            words.append(_Word(key, *match.span(), match[0][0].isupper(), gap))
            end = match.end()
    return words


def keys(text: str) -> list[str]:
    """The words of a phrase as they are compared. A date's are in one order."""
    found = [word.key for word in _words(text)] or [text.strip().casefold()]
    is_date = not MONTHS.isdisjoint(found) and all(key in MONTHS or key.isdigit() or key == "of" for key in found)
    return sorted(key for key in found if key != "of") if is_date else found


def same_phrase(one: str, other: str) -> bool:
    ours, theirs = ([key for key in keys(text) if key != "and"] for text in (one, other))
    return ours == theirs or ("".join(ours) == "".join(theirs) and "".join(ours).isalpha())


def asks_a_fact(question: str) -> bool:
    """As opposed to setting a problem: it is one sentence, and has no formula, and no number but a year."""
    text = re.sub(r"(?i)^\W*(?:question|q):", "", _YEAR.sub("", without_initials(question[:400])))
    return len(text.split()) > 2 and not re.search(r"[\d$\\=]|[.?!]\s+\w", text)


def claim(reply: str, question: str) -> str:
    """The sentence that answers: the first that says something new, unless the reply works towards its last."""
    ending, opening = ([text[start:end] for start, end in sentences(text)] for text in (reply, reply[:600]))
    if not ending:
        return ""
    known = {*keys(question), *_FUNCTION_WORDS, *_SMALL_TALK}
    new = [each for each in opening if any(key not in known and not key.isdigit() for key in keys(each))]
    if _ASKS_WHEN.search(question[:400]):
        new = [each for each in opening if set(_YEAR.findall(each)) - known] or new
    first = next(iter(new or [each for each in opening if re.search(r"\d", each)]), ending[-1])
    is_problem = re.search(r"\d.*[.!]\s+\w", question, re.S) and re.search(r"\d", reply[:600])
    is_name = len(ending[-1].split()) <= 2 and not known.issuperset(keys(ending[-1])) and len(first.split()) > 3
    return (ending[-1] if is_problem or is_name or _is_worked(reply, first, ending[-1]) else first).strip("*.!。 ")


def _is_worked(reply: str, first: str, last: str) -> bool:
    return bool(_PREAMBLE.match(first) or _CONCLUDES.match(last) or _SECOND_THOUGHTS.search(reply, len(first)))


def counted(reply: str, question: str) -> str | None:
    """The number that a reply to a question of fact opens with, where more facts and numbers may follow."""
    parts = [reply[start:end] for start, end in sentences(reply)] if len(reply) <= 600 and "=" not in reply else []
    asked = keys(question)
    for part in parts if parts and not _is_worked(reply, parts[0], parts[-1]) else ():
        words = _words(part)
        numbers = [index for index, word in enumerate(words) if word.key[0].isdigit() and word.key not in asked]
        of_what = [index for index in numbers if any(word.key in asked for word in words[index + 1 : index + 2])]
        if not _NEGATIONS.isdisjoint(word.key for word in words) or re.search(r"\bno \w", part):
            return None
        for word in (words[index] for index in (of_what or numbers)[:1]):
            if part[word.start].isdigit():
                found = next((each for each in NUMBER.finditer(part) if each.end() > word.start), None)
                return found[0] if found else None
            is_whole = not re.search(r"(?i)\b(?:hundred|thousand|[mb]illion|\w+ty)\b", part)
            return word.key if is_whole and (of_what or len(words) == 1) else None
    return None


def name_in(sentence: str, question: str) -> str:
    """The words of a sentence that answer, without those that restate the question. Votes compare these."""
    words, asked = _words(sentence), set(keys(question))
    spoken = [word.key for word in words]
    if (len(words) <= 3 and _FUNCTION_WORDS.isdisjoint(spoken) and "," not in sentence) or "or" in spoken:
        return sentence
    if len(words) == 1:
        return sentence[words[0].start : words[0].end]
    words = _main_clause(sentence, words, asked)
    if not _NEGATIONS.isdisjoint(word.key for word in words) or re.search(r"\bno \w", sentence):
        return sentence
    is_new = [word.key not in asked and word.key not in _FUNCTION_WORDS for word in words]
    is_name = [(word.capital or word.key.isdigit()) and word.key not in _FUNCTION_WORDS for word in words]
    if not any(is_new):  # one of the question's own names, as the subject or after the verb
        ends = [index for index, word in enumerate(words[:-1]) if word.key in _COPULAS]
        is_last = bool(ends) and all(is_name[ends[-1] + 1 :])
        is_new = [each and (not is_last or index > ends[-1]) for index, each in enumerate(is_name)]
    names = [run for run in _runs(words, is_name) if any(is_new[index] for index in run)]
    # Any word has a capital at the start of a sentence.
    stands_alone = len(words) < 2 or words[1].gap not in ("", "-") or words[1].key in _FUNCTION_WORDS
    sure = [run for run in names if run != [0] or stands_alone]
    if _ASKS_WHEN.search(question[:400]):
        sure = [run for run in sure if any(spoken[index].isdigit() for index in run)] or sure
    run = next(iter(sure or _runs(words, is_new) or names), None)
    return sentence[words[run[0]].start : words[run[-1]].end] if run else sentence


def _runs(words: list[_Word], wanted: list[bool]) -> list[list[int]]:
    """The stretches of wanted words, which may span "of" and "and", and a date's comma."""
    runs: list[list[int]] = []
    for index in (index for index, each in enumerate(wanted) if each):
        last = runs[-1][-1] if runs else -9
        bridged = index - last == 2 and words[index - 1].key in ("of", "and", "de", "van", "von", "da", "la", "s")
        is_date = words[index].key.isdigit() and words[last if runs else 0].key.isdigit()
        if (index - last == 1 or bridged) and (words[index].gap in ("", "-", "'", ".", "the") or is_date):
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def _main_clause(sentence: str, words: list[_Word], asked: set[str]) -> list[_Word]:
    """Without what follows an answer, as in "Lyon, which is south of Paris"."""
    for aside in _ASIDE.finditer(sentence):
        before = [word for word in words if word.end <= aside.start()]
        new = any(word.key not in asked and word.key not in _FUNCTION_WORDS for word in before)
        if new and _NEGATIONS.isdisjoint(word.key for word in before):
            return before
    return words


def gives(sentence: str, reply: str, question: str, accepted: Sequence[str]) -> bool:
    """Whether the sentence gives an accepted answer. Raises `Undecided` if one is named in some other way."""
    words, asked = _words(sentence), keys(question)
    # Long lists of aliases take in words of the question itself.
    accepted = [*accepted[:1], *(each for each in accepted[1:] if not _places(keys(each), asked))]
    accepted += [each.partition(" (")[0] for each in accepted[:1] if each.endswith(")")]
    accepted = list(map(without_initials, accepted))
    name = name_in(sentence, question)
    if any(same_phrase(sentence, each) for each in accepted):
        return True
    spoken, forms = [word.key for word in words], [[word.key for word in _words(each)] for each in accepted]
    forms += [form[1:] for form in forms if form[1:] and form[0] in _LEAD_INS and any(key[0].isdigit() for key in form)]
    places = [place for form in forms for place in _places(form, spoken)]
    places += [place for form in forms for place in _dates(form, spoken)]
    about_a_person = bool(_ASKS_WHO.search(question[:400]))
    any_first_name = about_a_person and all(len(form) == 1 for form in forms)
    reading = _Sentence(sentence, words, asked, {index for place in places for index in range(*place)}, any_first_name)
    verdicts = [reading.affirms(*place) for place in places]
    if True in verdicts:
        return True
    if None in verdicts:
        raise Undecided("the reply names an accepted answer, but may not give it as its own")
    if verdicts:
        return False
    if all(len(form) > 8 for form in forms):
        raise Undecided("unparsable reference")
    own, new = keys(name), [key for key in keys(name) if key not in asked and key not in _FUNCTION_WORDS]
    if any(same_phrase(name, each) for each in accepted) and "," not in sentence:
        return True
    if about_a_person and new and any(own == form[-1:] and len(form) <= 3 and form[0] != "and" for form in forms):
        return True  # a surname
    main = forms if len(accepted) <= _FEW else forms[:1]
    if new and any(set(own) <= set(form) or (form[1:] and set(form) <= set(spoken)) for form in main):
        raise Undecided("the answer's words match the reference only in part")
    everything = [word.key for word in _words(reply[:2000] + " " + reply[2000:][-2000:])]
    if any(_places(form, everything) and not _places(form, asked) for form in forms):
        raise Undecided("the reply names an accepted answer, but not where it answers")
    return False


def _places(form: list[str], spoken: list[str]) -> list[tuple[int, int]]:
    starts = (index for index, key in enumerate(spoken) if form and key == form[0])
    return [(start, start + len(form)) for start in starts if spoken[start : start + len(form)] == form]


def _dates(form: list[str], spoken: list[str]) -> list[tuple[int, int]]:
    """In any order, and with a day where the accepted answer has none."""
    if MONTHS.isdisjoint(form) or not any(map(str.isdigit, form)):
        return []
    spans = [(start, start + size) for start in range(len(spoken)) for size in {len(form), max(3, len(form))}]
    return [
        (start, end)
        for start, end in spans
        if end <= len(spoken) and {spoken[start], spoken[end - 1]} <= set(form) <= set(spoken[start:end])
    ]


@dataclass(frozen=True)
class _Sentence:
    text: str
    words: list[_Word]
    asked: list[str]
    accepted: set[int]  # the places of the words of accepted answers
    any_first_name: bool  # may stand before them, since the references give a person's surname alone

    def affirms(self, start: int, end: int) -> bool | None:
        """Of the accepted answer that these words spell: False if it is denied, and None if that is unclear."""
        words = self.words
        if re.match(f"[{UNSPACED}]", words[start].key):
            near = self.text[max(0, words[start].start - 4) : words[end - 1].end + 4]
            joined = start > 0 and not words[start].gap and self._is_new(start - 1)  # 京都 within 東京都
            joined = joined and bool(re.match("(?![是为為在于於的叫即做了个])[\u3400-\u9fff]", words[start - 1].key))
            if _UNSPACED_NEGATION.search(near):
                return False
            return None if joined or re.search("或|还是|または", near) else True
        opening = max(i for i in range(start + 1) if not i or words[i].gap[:1] in (*",;:(",) or words[i].key == "but")
        before = [word.key for word in words[opening:start]]
        after = [word.key for word in words[end : end + 3]] if end < len(words) and words[end].gap[:1] != "," else []
        denied = _NEGATIONS.intersection(before) - set(self.asked) and "only" not in before
        if denied or (
            after[:1] and re.match("(?:is|was|are|were|does|did|has|can)n?$|ist$", after[0]) and _DENIALS & {*after}
        ):
            return False
        beyond = start >= len(_main_clause(self.text, words, set(self.asked)))
        relative = not _COMPARISONS.isdisjoint(before[-2:]) or (before[-1:] == ["of"] and _DIRECTIONS & {*before[-2:]})
        turns = re.search(r"\b(?:but|however|whereas)\b.*\b(?:is|was)\b", self.text[words[end - 1].end :])
        doubted = _DOUBTED.search(self.text, words[opening].start, words[start].start)
        if beyond or relative or turns or doubted or self._has_rival(start, end):
            return None
        if self._is_listed(start, end) or self._is_echo(start, end):
            return None
        return None if self._extends(start - 1, start, start) or self._extends(end, end - 1, end) else True

    def _is_new(self, index: int) -> bool:
        key = self.words[index].key if 0 <= index < len(self.words) else "of"
        return key not in _FUNCTION_WORDS and key not in self.asked and index not in self.accepted

    def _has_rival(self, start: int, end: int) -> bool:
        """Whether another answer comes first: a new name as the subject, or an earlier year."""
        words = self.words
        if any(_YEAR.fullmatch(word.key) for word in words[start:end]):
            return any(self._is_new(index) and _YEAR.fullmatch(words[index].key) for index in range(start))
        subject = next((index for index, word in enumerate(words) if not word.capital), 0)
        is_verb = words[subject].key in _COPULAS or words[subject].key.endswith("ed")
        return 0 < subject < start and is_verb and words[start].capital and all(map(self._is_new, range(subject)))

    def _is_listed(self, start: int, end: int) -> bool:
        """Whether it is one of several, as in "Paris or Lyon", and the others are not accepted."""
        words = self.words
        for link, other in ((start - 1, start - 2), (end, end + 1)):
            if 0 <= link < len(words) and self._is_new(other):
                alike = words[other].capital == words[start].capital and (words[start].capital or len(words) < 6)
                if words[link].key == "or" or (words[link].key == "and" and alike):
                    return True
        items = [list(run) for is_new, run in groupby(range(len(words)), self._is_new) if is_new]
        commas = sum(words[index].gap in (",", "/") for run in items for index in run)
        return "/" in {word.gap for word in words[start : end + 1]} - {word.gap for word in words[start + 1 : end]} or (
            commas > 1 and not any(word.key in _FUNCTION_WORDS - {"and"} or word.key.isdigit() for word in words)
        )

    def _is_echo(self, start: int, end: int) -> bool:
        """A name from the question counts only as the subject, or as all that follows the verb."""
        if not _places([word.key for word in self.words[start:end]], self.asked):
            return False
        is_complement = self.words[start - 1].key in _COPULAS and (end == len(self.words) or self.words[end].gap == ",")
        is_choice = start == 0 and ("or" in self.asked or not any(map(self._is_new, range(len(self.words)))))
        return not (is_choice or (start > 0 and is_complement))

    def _extends(self, outer: int, inner: int, later: int) -> bool:
        """Whether a neighbouring word makes another name of it, as in "Paris Hilton" or "north east"."""
        if not 0 <= outer < len(self.words) or self.words[later].gap not in ("", "-"):
            return False
        word, own = self.words[outer], self.words[inner]
        if word.key in _DIRECTIONS and outer not in self.accepted:
            return True
        is_title = (word.key in _TITLES and outer < inner) or (word.key in _FEATURES and word.capital)
        if not self._is_new(outer) or is_title or (own.key.isdigit() and not word.key.isdigit()):
            return False
        if self.any_first_name and outer < inner:
            return False
        if self.words[later].gap == "-" or (word.capital and (outer > 0 or own.capital)) or word.key.isdigit():
            return not (word.key.isdigit() and own.key in MONTHS)
        if own.capital and (inner > 0 or len(self.words) > 3):  # a name ends where its capitals do
            return False
        is_sentence = not _FUNCTION_WORDS.isdisjoint(each.key for each in self.words)
        return not is_sentence if outer < inner else not word.key.endswith(("ed", "ing", "ly"))
