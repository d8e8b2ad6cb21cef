"""Finding a short answer: the sentence that gives it, and the name or number in that. It never sees the reference."""

import re

from probekit.grading.answers import sentences
from probekit.grading.values import NUMBER, is_symbolic
from probekit.grading.words import (
    COPULAS,
    FUNCTION_WORDS,
    NEGATIONS,
    YEAR,
    Word,
    keys,
    without_initials,
    word_set,
    words_of,
)

_SMALL_TALK = word_set("more less great good question thank asking easy happy help hope")
_ASKS_WHEN = re.compile(r"^\W*(?:\w+: )?when\b|\b(?:what|which) year", re.I)
_ASIDE = re.compile(r", (?:which|who|whose|where|an?|but|while|though|although|not)\b|;| but | because | whereas ")
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|correction|I mean|on second thought|scratch that)\b", re.I)
_CONCLUDES = re.compile(r"\W*(?:so|therefore|thus|hence|in (?:conclusion|short|summary)|that (?:is|would be))\b", re.I)
_PREAMBLE = re.compile(
    r"\W*(?:let|first,|step|to (?:answer|find|determine)|we need|okay|ok|hmm)\b|.*[:?=]\W*$|.*=", re.I
)


def asks_a_fact(question: str) -> bool:
    """As opposed to setting a problem: it is one sentence, and has no formula, and no number but a year."""
    text = re.sub(r"(?i)^\W*(?:question|q):", "", YEAR.sub("", without_initials(question[:400])))
    return len(text.split()) > 2 and not re.search(r"[\d$\\=]|[.?!]\s+\w", text)


def claim(reply: str, question: str) -> str:
    """The sentence that answers: the first that says something new, unless the reply works towards its last."""
    ending, opening = ([text[start:end] for start, end in sentences(text)] for text in (reply, reply[:600]))
    if not ending:
        return ""
    known = {*keys(question), *FUNCTION_WORDS, *_SMALL_TALK}
    new = [each for each in opening if any(key not in known and not key.isdigit() for key in keys(each))]
    if _ASKS_WHEN.search(question[:400]):
        new = [each for each in opening if set(YEAR.findall(each)) - known] or new
    first = next(iter(new or [each for each in opening if re.search(r"\d", each)]), ending[-1])
    is_problem = re.search(r"\d.*[.!]\s+\w", YEAR.sub("", question), re.S) and re.search(r"\d", reply[:600])
    is_name = len(ending[-1].split()) <= 2 and not known.issuperset(keys(ending[-1])) and first[1:].islower()
    is_name = is_name and ending[-1].istitle() and ending[-1].endswith(".") and len(first.split()) > 3
    return (ending[-1] if is_problem or is_name or _is_worked(reply, first, ending[-1]) else first).strip("*.!。 ")


def _is_worked(reply: str, first: str, last: str) -> bool:
    return bool(_PREAMBLE.match(first) or _CONCLUDES.match(last) or _SECOND_THOUGHTS.search(reply, len(first)))


def counted(reply: str, question: str) -> str | None:
    """The number that a reply to a question of fact opens with, where more facts and numbers may follow."""
    parts = [reply[start:end] for start, end in sentences(reply)] if len(reply) <= 600 else []
    if re.search(r"[=\\]|\$\D", reply) or is_symbolic(reply, 0, 600):
        return None
    asked = keys(question)
    for part in parts if parts and not _is_worked(reply, parts[0], parts[-1]) else ():
        words = words_of(part)
        numbers = [index for index, word in enumerate(words) if word.key[0].isdigit() and word.key not in asked]
        of_what = [index for index in numbers if any(word.key in asked for word in words[index + 1 : index + 2])]
        if not NEGATIONS.isdisjoint(word.key for word in words) or re.search(r"\bno \w", part):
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
    words, asked = words_of(sentence), set(keys(question))
    spoken = [word.key for word in words]
    if (len(words) <= 3 and FUNCTION_WORDS.isdisjoint(spoken) and "," not in sentence) or "or" in spoken:
        return sentence
    if len(words) == 1:
        return sentence[words[0].start : words[0].end]
    words = main_clause(sentence, words, asked)
    if not NEGATIONS.isdisjoint(word.key for word in words) or re.search(r"\bno \w", sentence):
        return sentence
    is_new = [word.key not in asked and word.key not in FUNCTION_WORDS for word in words]
    is_name = [(word.capital or word.key.isdigit()) and word.key not in FUNCTION_WORDS for word in words]
    if not any(is_new):  # one of the question's own names, as the subject or after the verb
        ends = [index for index, word in enumerate(words[:-1]) if word.key in COPULAS]
        is_last = bool(ends) and all(is_name[ends[-1] + 1 :])
        is_new = [each and (not is_last or index > ends[-1]) for index, each in enumerate(is_name)]
    names = [run for run in _runs(words, is_name) if any(is_new[index] for index in run)]
    # Any word has a capital at the start of a sentence.
    stands_alone = len(words) < 2 or words[1].gap not in ("", "-") or words[1].key in FUNCTION_WORDS
    sure = [run for run in names if run != [0] or stands_alone]
    if _ASKS_WHEN.search(question[:400]):
        sure = [run for run in sure if any(spoken[index].isdigit() for index in run)] or sure
    run = next(iter(sure or _runs(words, is_new) or names), None)
    return sentence[words[run[0]].start : words[run[-1]].end] if run else sentence


def _runs(words: list[Word], wanted: list[bool]) -> list[list[int]]:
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


def main_clause(sentence: str, words: list[Word], asked: set[str]) -> list[Word]:
    """Without what follows an answer, as in "Lyon, which is south of Paris"."""
    for aside in _ASIDE.finditer(sentence):
        before = [word for word in words if word.end <= aside.start()]
        new = any(word.key not in asked and word.key not in FUNCTION_WORDS for word in before)
        if new and NEGATIONS.isdisjoint(word.key for word in before):
            return before
    return words
