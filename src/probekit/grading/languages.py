"""Other languages' digits, punctuation and ways of writing a number."""

import re
import unicodedata
from fractions import Fraction
from functools import cache

# Scripts that put no spaces between words: Thai to Khmer, kana and Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
FULL_STOPS = "。｡।॥۔።။"
_PUNCTUATION = dict(zip("、،٬٫٪؟؛\u2019「」«»\u00a0\u2007\u2009\u202f\u3000", ',,,.%?;\'""""     ', strict=True))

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
_HAN_SCALES = {
    "十": 10,
    "百": 100,
    "千": 1000,
    "万": 10**4,
    "萬": 10**4,
    "만": 10**4,
    "亿": 10**8,
    "億": 10**8,
    "억": 10**8,
}
_HAN_DIGITS = dict(zip("零〇一二两兩三四五六七八九", "0012223456789", strict=True))
_HAN_PART = rf"(\d+(?:\.\d+)?|[{''.join(_HAN_DIGITS)}]+)?([{''.join(_HAN_SCALES)}](?![克米瓦])|$)"
# A number as a language other than English may write it.
FOREIGN_DIGITS = (
    rf"(?:\d+(?:\.\d+)? ?[{''.join(_HAN_SCALES)}]+(?![克米瓦]))+\d*"
    rf"|(?:[1-9]\d{{0,2}}(?:[. ]\d{{3}})+(?!\d)(?:,\d+)?|\d+,\d+(?![,.]?\d)|\d+(?= (?i:{'|'.join(_SCALE)})\b))"
    rf"(?: (?i:{'|'.join(_SCALE)})\b)?"
)
# Chinese numerals, but not the 一 of words such as 一共, "in all".
HAN_NUMBER = re.compile(rf"(?!一[共起定样些直般])[{''.join(_HAN_DIGITS)}十][{''.join([*_HAN_DIGITS, *_HAN_SCALES])}]*")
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
    if (digit := unicodedata.decimal(character, None)) is not None:
        return str(digit)
    if character in "✅✓✔🎉👍\ufe0f":
        return " "
    return chr(ord(character) - 0xFEE0) if "\uff01" <= character <= "\uff5e" else _PUNCTUATION.get(character, character)


def ascii_marks(text: str) -> str:
    """With ASCII digits, spaces and punctuation. Each character keeps its place."""
    return text if text.isascii() else text.translate({ord(each): _plain(each) for each in set(text)})


def is_foreign(text: str) -> bool:
    """Whether it is in a language other than English, by its commonest words and its script."""
    return len(_FOREIGN.findall(text)) > len(_ENGLISH.findall(text))


def number_readings(answer: str, context: str) -> tuple[str, str | None]:
    """The answer with its number as English writes it, and a less likely reading of 1.250 or 1,250.

    `context` is the text around it, which shows the language.
    """
    bare = (
        re.sub(r"\\(?:text|mathrm|mbox)\s*\{([^{}]*)\}", r" \1", answer[:200]).replace("{,}", ",").replace("\\,", " ")
    )
    bare, foreign = re.sub("^[负負]", "-", bare), is_foreign(context)
    if foreign and (value := _han_value(bare)) is not None:
        return _written(value), None
    match = re.fullmatch(r"\\?[$£€¥₽₹]? ?(-?\d(?:[\d,.']| (?=\d{3}))*+)\s*+(\\?%|\D*)", bare.strip())
    if not match:
        return answer, None
    digits, words = match[1].rstrip(".,"), match[2].strip()
    if re.fullmatch(r"-?[1-9]\d{0,2}(?:(?:[ ']\d{3})+|(?:,\d\d)+,\d{3})(?:\.\d+)?", digits):  # Swiss and Indian too
        digits = re.sub("[ ',]", "", digits)
    commas = foreign and not _POINT_SCRIPTS.search(context)
    other = None
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", digits):
        whole, decimal = re.sub("[.,]", "", digits), digits.replace(",", ".")
        digits, other = (whole, decimal if commas else None) if commas or "," in digits else (decimal, whole)
    elif re.fullmatch(r"-?[1-9]\d{0,2}(?:[. ]\d{3})+(?:,\d+)?|-?0,\d+" + r"|-?\d+,\d+" * commas, digits):
        digits = re.sub("[. ]", "", digits).replace(",", ".")
    if not re.fullmatch(r"-?\d+(?:\.\d+)?", digits):
        return answer, None
    if foreign and (scale := _SCALE.get(words.casefold().partition(" ")[0].rstrip("."))):
        return _written(Fraction(digits) * scale), None
    if foreign and not words.isascii() and not re.search(r"[\u03c0\u221a\u00b0-\u00be\u2070-\u209f]", words):
        return digits, other  # a unit that we do not know
    is_as_written = digits == re.sub(r",(?=\d{3}\b)", "", match[1].rstrip(".,"))
    return answer if is_as_written and answer[0] not in "负負" else f"{digits} {words}".strip(), other


def _han_value(text: str) -> Fraction | None:
    """Of 十二, 3万5千 or 1.2亿, with or without a counting word after it."""
    numerals = "".join([*_HAN_DIGITS, *_HAN_SCALES])
    match = re.fullmatch(
        rf"((?:[\d.{numerals}](?<![千百](?=[克米瓦])))+)[^\x00-\x7f{numerals}]{{0,3}}", text.replace(" ", "")
    )
    if not match or match[1].isascii() or not re.fullmatch(f"(?:{_HAN_PART})+", match[1]):
        return None
    total = section = Fraction(0)
    for digits, mark in filter(any, re.findall(_HAN_PART, match[1])):
        number, scale = Fraction("".join(_HAN_DIGITS.get(each, each) for each in digits) or 0), _HAN_SCALES.get(mark, 1)
        if scale > 1000:
            total, section = total + ((section + number) or 1) * scale, Fraction(0)
        else:
            section += (number if digits else 1) * scale
    return total + section


def _written(value: Fraction) -> str:
    return str(value if value.denominator == 1 else float(value))
