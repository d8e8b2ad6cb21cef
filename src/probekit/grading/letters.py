"""Multiple choice: the letters that a sentence chooses."""

import re
from string import ascii_uppercase

from probekit.data.choices import letters_of
from probekit.data.references import Span

MOST_UNLISTED = 10  # letters that are taken for options where none are known
_ONE = r"(?:\\text(?:bf)?\{)?[(\[*]{0,3}(?<![A-Za-z\d'])[A-Z](?![A-Za-z\d'])[)\]*}]{0,4}"
_LINK = r"[,;]? \(?(?:(?:but )?(?:it )?(?:could|might|may) (?:also )?be|and/or|and|or|&)(?:,? (?:maybe|possibly|perhaps|also),?)? |[,/&+] ?| "
_RUN = re.compile(
    rf"{_ONE}(?:(?:(?<=\)) [^(),.\n]{{1,40}}?(?=,? (?:or|and) \(?[A-Z]\)))?(?:{_LINK})(?:option |choice )?{_ONE})*"
)
_CUE = re.compile(
    r"(?:\b(?:options?|choices?|letter|is|are|be|choose|pick|select|with|so|either|both|ist|es|est|la)|[^\x00-\x7f]):? ?$",
    re.I,
)
_DENIED = re.compile(
    r"\b(?:not|than|unlike|except|out|eliminate|because|since|whereas|while)(?: option| choice)? $", re.I
)
_VERDICT = re.compile(
    r" (?:is|are) (?:the )?(?:(not|wrong|incorrect|false)|correct|right|best|answer)\b(?! (?:that|in|about)\b)"
)


def chosen_letters(text: str, start: int, end: int, count: int, is_marked: bool) -> list[Span]:
    """Each run of letters that it puts forward, such as "B" or "(A) or (C)". `count` is 0 if no options are known."""
    sentence, found = text[start:end], []
    if count and letters_of(sentence, count) and (is_marked or len(sentence) <= 8 or "," in sentence):
        return [_inner(text, start, end)]
    for run in _RUN.finditer(sentence):
        before, after = sentence[max(0, run.start() - 20) : run.start()], sentence[run.end() :]
        letters = [each for each in run[0] if each.isupper()]
        verdict = _VERDICT.match(after)
        if not set(letters) <= set(ascii_uppercase[: count or MOST_UNLISTED]) or _DENIED.search(before):
            continue
        if (verdict and verdict[1]) or before.rstrip()[-1:].isdecimal():  # or it is a unit
            continue
        opens = not before.strip(" *$:")
        is_word = run[0] in ("A", "I") and after[:1] == " " and after.split()[0] not in ("is", "because", "since", "-")
        is_bracketed = ")" in run[0] and not before[-1:].isalpha()
        is_named = before.lower().endswith(("option ", "choice "))
        is_likely = verdict or _CUE.search(before) or (opens and (is_marked or after[:1] in ".:,"))
        if is_bracketed or is_named or (count and is_likely and not is_word):
            found.append(_inner(text, start + run.start(), start + run.end()))
            if verdict or (opens and is_marked):
                return found[-1:]
    return found


def _inner(text: str, start: int, end: int) -> Span:
    """Without the brackets around a single letter."""
    letters = [index for index in range(start, end) if text[index].isupper()]
    letters = letters or [index for index in range(start, end) if text[index].isalpha()]
    return (letters[0], letters[0] + 1) if len(letters) == 1 else (start, end)


def letters_in(answer: str, count: int) -> list[str]:
    """The options that an answer names by letter. It may go on, as in "B) neon"."""
    runs = chosen_letters(answer, 0, len(answer), count or MOST_UNLISTED, True)
    if not runs or answer[: runs[0][0]].strip("([* ").lower() not in ("", "option", "choice"):
        return []
    run, rest = answer[slice(*runs[0])], answer[runs[0][1] :]
    if rest[:1] == " ":  # "C major", "B + 2"
        return []
    return letters_of(run, count or MOST_UNLISTED) or sorted({each[-1] for each in re.findall(r"\b[A-Z]\b", run)})
