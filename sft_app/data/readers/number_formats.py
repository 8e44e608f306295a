"""A workbook's numbers and dates as their cells show them, with English separators and names."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import takewhile

# Excel shows these in the notation of the reader's country, which the file does not hold.
_LOCAL_DATE = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(F[48]00|x-sys\w+)\].*", re.IGNORECASE)
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[-+]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


class UnknownFormatError(ValueError):
    """The format has a part that is not supported, such as a fraction or a condition."""


def shown(value: float | date | time | timedelta, code: str) -> str:
    """The text that Excel shows for a value under the number format `code`."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        elif re.match(r"\[([<>=]|dbnum|natnum)", token, re.IGNORECASE):
            raise UnknownFormatError
        else:
            sections[-1].append(token)
    if not isinstance(value, int | float):
        if _LOCAL_DATE.fullmatch(code) or code == "General":
            return str(value).removesuffix(" 00:00:00")
        return _date(value, sections[0]).strip()
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    return ("-" * (value < 0 and index == 0) + _number(abs(value), sections[index])).strip()


def _literal(token: str) -> str:
    if token[0] == "[":  # a currency and its country, or a colour
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: float, tokens: list[str]) -> str:
    general = f"{value:.15g}".upper()  # Excel keeps 15 digits, so 0.1 + 0.2 shows as 0.3
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        plain = str(value) if isinstance(value, int) else general if value >= 1e15 else f"{Decimal(general):f}"
        return "".join(plain if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    if "/" in tokens[places[0] : places[-1]]:
        raise UnknownFormatError
    number = Decimal(general).scaleb(2 * tokens.count("%"))
    if marks := [index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-")]:
        return _scientific(number, tokens[: marks[0]], tokens[marks[0]], tokens[marks[0] + 1 :])
    thousands = len(list(takewhile(",".__eq__, tokens[places[-1] + 1 :])))
    return _fixed(number.scaleb(-3 * thousands), tokens, grouped="," in tokens[places[0] : places[-1]])


def _scientific(number: Decimal, mantissa: list[str], mark: str, exponent: list[str]) -> str:
    whole, _, fraction = "".join(token for token in mantissa if token in (*_DIGITS, ".")).partition(".")
    if len(whole) != 1:
        raise UnknownFormatError
    number = Context(len(fraction) + 1, ROUND_HALF_UP).plus(number)
    power = number.adjusted() if number else 0
    sign = "-" if power < 0 else mark[1].strip("-")
    return _fixed(number.scaleb(-power), mantissa) + mark[0] + sign + _fixed(Decimal(abs(power)), exponent)


def _fixed(number: Decimal, tokens: list[str], *, grouped: bool = False) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    left, right = ([token for token in side if token != ","] for side in (tokens[:point], tokens[point + 1 :]))
    wanted_left, wanted_right = ("".join(token for token in side if token in _DIGITS) for side in (left, right))
    rounded = number.quantize(Decimal(1).scaleb(-len(wanted_right)), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(len(wanted_left.lstrip("#?")))
    fraction = fraction.rstrip("0").ljust(len(wanted_right.rstrip("#?")), "0")
    if grouped:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    # Each place takes a digit, and the first takes all that are left over.
    spare = max(len(whole) - len(wanted_left) + 1, 0)
    digits = [whole[:spare], *[""] * (len(wanted_left) - len(whole) - 1), *whole[spare:]]
    before = _filled(left, digits) + ("" if wanted_left else whole)
    return before + "." * (point < len(tokens)) + _filled(right, list(fraction))


def _filled(tokens: list[str], digits: list[str]) -> str:
    rest = iter(digits)
    return "".join(next(rest, "") if token in _DIGITS else _literal(token) for token in tokens)


def _date(value: date | time | timedelta, tokens: list[str]) -> str:
    day_zero = datetime(1900, 1, 1)
    if isinstance(value, timedelta):
        moment = day_zero + value
    elif isinstance(value, time):
        moment = datetime.combine(day_zero, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    decimals = tokens.count("0")
    moment += timedelta(seconds=0.5 / 10**decimals)
    codes = [token.lower() for token in tokens]
    units = [(index, code.strip("[]")[0]) for index, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    kinds = "".join(kind for _, kind in units)
    minutes = {units[found.start()][0] for found in re.finditer("(?<=h)m|m(?=s)", kinds)}
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    parts, fraction = [], iter(f"{moment:%f}")
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if code in names:
            parts.append(moment.strftime(names[code]))
        elif re.fullmatch(r"\[(h+|m+|s+)\]", code):
            seconds = int((moment - day_zero).total_seconds())
            parts.append(str(seconds // {"h": 3600, "m": 60, "s": 1}[code[1]]).zfill(len(code) - 2))
        elif code[0] in numbers and len(code) <= 2:
            parts.append(str(moment.minute if index in minutes else numbers[code[0]]).zfill(len(code)))
        elif code.isascii() and code.isalpha() and code != "t":
            raise UnknownFormatError
        else:
            parts.append(next(fraction, "0") if code == "0" else _literal(token))
    return "".join(parts)
