"""Other languages' digits, punctuation and ways of writing a number."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from functools import cache

# Scripts that put no spaces between words: Thai to Khmer, kana and Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
FULL_STOPS = "。｡।॥۔።။"
_PUNCTUATION = dict(
    zip("、،٬٫٪؟؛\u2019\u2212“”「」«»\u00a0\u2007\u2009\u202f\u3000", ',,,.%?;\'-""""""     ', strict=True)
)

ANSWER_WORDS = (
    *("antwort", "antwoord", "réponse", "respuesta", "resposta", "risposta", "răspunsul", "răspuns", "odpowiedź"),
    *("odpověď", "válasz", "svaret", "svar", "vastaus", "cevap", "yanıt", "jawabannya", "jawaban", "đáp án", "jibu"),
    *("ответ", "відповідь", "отговор", "απάντηση", "الإجابة", "الجواب", "پاسخ", "جواب", "התשובה", "תשובה"),
    *("उत्तर", "উত্তর", "సమాధానం", "பதில்", "คำตอบ", "答案", "答え", "正解", "回答", "答", "정답", "답변", "답"),
)
COPULAS = (
    *("ist", "lautet", "is", "est", "es", "é", "è", "este", "to", "är", "er", "adalah", "là", "ni", "είναι"),
    *("هي", "هو", "है", "হল", "হলো", "คือ", "是", "为", "為", "は", "은", "는", "—"),
)
_SCALES = {
    10**3: "тысяч тысячи тысяча тыс tausend mille mil",
    10**6: "миллион миллиона миллионов млн millionen millions millones millón milhões milioni",
    10**9: "миллиард миллиарда миллиардов млрд milliarde milliarden milliard milliards miliardi",
}
_SCALE = {word: scale for scale, words in _SCALES.items() for word in words.split()}
_HAN_SCALES = {mark: 10 ** int(power) for mark, power in zip("十百千万萬만亿億억", "123444888", strict=True)}
_HAN_DIGITS = dict(zip("零〇一二两兩三四五六七八九", "0012223456789", strict=True))
_HAN_DIGIT, _HAN_SCALE = f"[{''.join(_HAN_DIGITS)}]", f"[{''.join(_HAN_SCALES)}](?![克米瓦])"  # 千克 is a kilogram
_HAN_PART = re.compile(rf"(\d+(?:\.\d+)?|{_HAN_DIGIT}+)?({_HAN_SCALE})?")
# Not the 一 of words such as 一共, "in all".
HAN_NUMBER = re.compile(
    rf"(?:\d+(?:\.\d+)? ?(?:{_HAN_SCALE})+)+\d*|(?!一[共起定样些直般])(?:{_HAN_DIGIT}|十)(?:{_HAN_DIGIT}|{_HAN_SCALE})*"
)
# A number as a language other than English may write it.
FOREIGN_DIGITS = (
    rf"{HAN_NUMBER.pattern}|(?:[1-9]\d{{0,2}}(?:[. ]\d{{3}})+(?!\d)(?:,\d+)?|\d+,\d+(?![,.]?\d)"
    rf"|\d+(?= (?i:{'|'.join(_SCALE)})\b))(?: (?i:{'|'.join(_SCALE)})\b)?"
)
_WRITTEN = re.compile(r"\\?[$£€¥₽₹]? ?(?P<sign>-?)(?P<digits>\d++(?:(?:[,.']| (?=\d{3}))\d++)*+)[.,]?(?P<words>\D*)")
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|sf)|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_ENGLISH = re.compile(r"\b(?:the|is|are|of|has|have|and|she|they|with|each|there|that|how|what|it|we|answer)\b", re.I)
_FOREIGN = re.compile(
    r"\b(?:der|das|und|ist|wie|viele?|sind|hat|le|la|les|des|est|et|combien|el|los|las|es|que|por|il|di|che|het|een|"
    rf"van|de|um|uma|yang|ya|na|ni|kwa|{'|'.join(ANSWER_WORDS)})\b|[^\W\d_a-z\xaa-\xbf\u0370-\u03ff\u2070-\u218f]+"
    r"|[\u0370-\u03ff]{3,}",
    re.I,
)
_POINT_SCRIPTS = re.compile("[\u0590-\u05ff\u0900-\u0eff\u3040-\u9fff\uac00-\ud7af]")  # of languages that write 2.5


@cache
def _plain(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    if character in "✅✓✔🎉👍\ufe0f" or unicodedata.category(character) == "Cf":  # those are invisible
        return " "
    return chr(ord(character) - 0xFEE0) if "\uff01" <= character <= "\uff5e" else _PUNCTUATION.get(character, character)


def ascii_marks(text: str) -> str:
    """With ASCII digits, spaces and punctuation. Each character keeps its place."""
    return text if text.isascii() else text.translate({ord(each): _plain(each) for each in set(text)})


def is_foreign(text: str) -> bool:
    """Whether it is in a language other than English, by its commonest words and its script."""
    return len(_FOREIGN.findall(text)) > len(_ENGLISH.findall(text))


def in_english(answer: str, context: str) -> tuple[str, str | None]:
    """The answer with its number as English writes it, and a less likely value of 1.250 or 1,250.

    `context` is the text around it, which shows the language.
    """
    if len(answer) > 200 or answer.isdecimal():
        return answer, None
    bare = TEXT_COMMAND.sub(r" \1", answer).replace("{,}", ",").replace("\\,", " ").strip()
    bare, foreign = "-" + bare[1:] if bare.startswith(("负", "負")) else bare, is_foreign(context)
    value = _han_value(bare) if foreign else None
    if value is not None:
        return _written(value), None
    match = _WRITTEN.fullmatch(bare)
    values = _values(match["digits"], foreign and not _POINT_SCRIPTS.search(context)) if match else []
    if not match or not values:
        return answer, None
    digits, *others = (match["sign"] + each for each in values)
    words, other = match["words"].strip(), next(iter(others), None)
    scale = _SCALE.get(words.casefold().partition(" ")[0].rstrip("."))
    if foreign and scale:
        return _written(Fraction(digits) * scale), None
    if foreign and any(each.isalpha() and each > "\u03ff" for each in words):
        return digits, other  # a unit that we do not know
    is_english = all(len(group) == 3 for group in match["digits"].partition(".")[0].split(",")[1:])
    is_as_written = is_english and values[0] == match["digits"].replace(",", "") and answer[0] not in "负負"
    return answer if is_as_written else f"{digits} {words}".strip(), other


def _values(digits: str, has_decimal_comma: bool) -> list[str]:
    """Of digits with marks between them, the likeliest first."""
    marks = [each for each in digits if not each.isdecimal()]
    groups = digits.translate(dict.fromkeys(map(ord, marks), " ")).split()
    whole, decimal = "".join(groups), f"{''.join(groups[:-1])}.{groups[-1]}"
    if not marks:
        return [whole]
    if len(set(marks)) == 1 and _are_thousands(groups):
        if marks == ["."] and not has_decimal_comma:
            return [decimal, whole]
        return [whole, decimal] if has_decimal_comma and marks in (["."], [","]) else [whole]
    if len(marks) == 1:
        return [decimal] if marks == ["."] or (marks == [","] and (has_decimal_comma or groups[0] == "0")) else []
    return [decimal] if marks[-1] in ".," and marks[-1] not in marks[:-1] and _are_thousands(groups[:-1]) else []


def _are_thousands(groups: list[str]) -> bool:
    """India groups all but the last three digits in twos."""
    first, *middle, last = groups
    return len(first) <= 3 and first[0] != "0" and len(last) == 3 and set(map(len, middle)) in (set(), {2}, {3})


def _han_value(text: str) -> Fraction | None:
    """Of 十二, 3万5千 or 1.2亿, with or without a counting word after it."""
    text = text.replace(" ", "")
    match = HAN_NUMBER.match(text)
    if not match or len(text) > match.end() + 3 or any(each.isascii() for each in text[match.end() :]):
        return None
    total = section = Fraction(0)
    for digits, mark in filter(any, _HAN_PART.findall(match[0])):
        number, scale = Fraction("".join(_HAN_DIGITS.get(each, each) for each in digits) or 0), _HAN_SCALES.get(mark, 1)
        if scale > 1000:
            total, section = total + ((section + number) or 1) * scale, Fraction(0)
        else:
            section += (number if digits else 1) * scale
    return total + section


def _written(value: Fraction) -> str:
    return str(value if value.denominator == 1 else Decimal(value.numerator) / value.denominator)
