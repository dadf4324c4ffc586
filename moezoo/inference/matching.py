"""The built-in ways to compare an answer with a reference: as text, or by their final numbers."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

# A comma counts only between thousands.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\da-z.])\.\d+)(?:e[-+]?\d{1,3}\b)?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_LATEX = rf"\\frac(?: ?(?:{_GROUP}|\d)){{2}}|\\sqrt(?:\[\d+\])? ?(?:{_GROUP}|\d+)|\\pi\b"
_POWER = rf"\^(?:{_GROUP}|-?\d+)"
_FACTOR = rf"(?:{_DIGITS}|{_LATEX})(?:{_POWER})?"
# A minus after a digit or a word is no sign, and a power of a unit, as in cm^2, is no number.
_NUMBER = re.compile(
    rf"{_POWER}|((?:(?<![\da-z)}}])-)?(?:\d+ (?=\d+/\d))?{_FACTOR}"
    rf"(?:(?:(?: ?/ ?|:| ?(?:\\times|\\cdot|[x*\u00d7]) ?(?=10\^)| ?(?=\\)))-?{_FACTOR})*)",
    re.IGNORECASE,
)
_SAME = {"\u2212": "-", "{,}": ",", r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\!": "", r"\$": "", "-$": "-"}
_SAME |= {"\u03c0": r"\pi ", "\u221a": r"\sqrt"}


def exact(text: str, reference: str) -> bool:
    return unicodedata.normalize("NFC", text.strip()) == unicodedata.normalize("NFC", reference.strip())


def number(text: str, reference: str) -> bool:
    return bool(found := final_numbers(text)) and found == final_numbers(reference)


def final_numbers(text: str) -> list[Fraction | str]:
    """Returns the numbers in the last box, after any equals sign there, or else the text's last number."""
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", lambda found: " " + _fraction(found[0]), text)
    for written, plain in _SAME.items():
        text = text.replace(written, plain)
    boxes = [box for box in re.findall(rf"\\boxed ?({_GROUP})", text) if box.strip("{ }")]
    found = list(filter(None, _NUMBER.findall(boxes[-1].rpartition("=")[2] if boxes else text)))
    return [_value(each) for each in (found if boxes else found[-1:])]


def _fraction(character: str) -> str:
    return unicodedata.normalize("NFKC", character).replace("\u2044", "/")


def _value(text: str) -> Fraction | str:
    """Returns a rational number's value. Any other, such as a root or a time of day, is compared as it is written."""
    with suppress(ArithmeticError, ValueError):
        return _rational(text)
    return re.sub(r"[\s{}]", "", text)


def _rational(text: str) -> Fraction:
    if (text := text.strip()).startswith("-"):
        return -_rational(text[1:])
    if parts := re.fullmatch(rf"(\d*) ?\\frac ?({_GROUP}|\d) ?({_GROUP}|\d)|(\d+) (\d+)/(\d+)", text):
        whole, above, below = (part.removeprefix("{").removesuffix("}") for part in parts.groups() if part is not None)
        return int(whole or 0) + _rational(above) / _rational(below)
    if parts := re.fullmatch(r"([^/]+)/([^/]+)", text):
        return _rational(parts[1]) / _rational(parts[2])
    if parts := re.fullmatch(r"(?:([\d.,]+) ?(?:\\times|\\cdot|[x*\u00d7]) ?)?(\d+)\^\{?(-?\d{1,3})\}?", text):
        return _rational(parts[1] or "1") * Fraction(parts[2]) ** int(parts[3])
    if not re.fullmatch(_DIGITS, text, re.IGNORECASE):
        raise ValueError("it is not rational")
    return Fraction(Decimal(text.replace(",", "")))


BUILT_IN = {"exact": exact, "number": number}
