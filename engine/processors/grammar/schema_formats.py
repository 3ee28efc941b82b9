"""The `format`s of JSON Schema, OpenAPI and Pydantic, as keywords that give only valid values."""

from ...tables.dates import DATE, HOUR, MINUTE
from .schema_keywords import Schema

_HEX = "[0-9a-f]"
_TIME = rf"{HOUR}:{MINUTE}:{MINUTE}(\.[0-9]+)?(Z|[+-]{HOUR}:{MINUTE})"
_NO_PUNYCODE = r"[A-Za-z0-9]([.-]?[A-Za-z0-9])*"  # A name with "--" must be valid Punycode.


def _uuid(version: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"


def _base64(last_two: str) -> Schema:
    digit = f"[A-Za-z0-9{last_two}]"
    return {"pattern": f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"}


UUID = _uuid("[1-8]")
_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path", "float", "double")
_HOSTNAME = {"format": "hostname", "pattern": f"^{_NO_PUNYCODE}$", "maxLength": 253}
_EMAIL = {"format": "email", "pattern": f"^[^@]{{1,64}}@{_NO_PUNYCODE}$", "maxLength": 254}
FORMATS: dict[str, Schema] = {
    # llguidance's own formats allow February 29 in any year, and a leap second in any minute.
    "date": {"pattern": f"^{DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{DATE}T{_TIME}$"},
    **{name: {"format": name} for name in ("duration", "ipv4", "ipv6", "uuid")},
    **{f"uuid{version}": {"pattern": _uuid(version)} for version in "1345678"},
    **{name: {} for name in _ANY_TEXT},
    **{name: {"format": "uri"} for name in ("uri", "iri", "iri-reference", "uri-reference", "url")},
    **dict.fromkeys(("email", "idn-email", "name-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    **dict.fromkeys(("base64", "byte"), _base64("+/")),
    "base64url": _base64("_-"),
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "json-pointer": {"pattern": "^(/([^~/]|~[01])*)*$"},
}
# Formats not listed here allow the usual values, but not every one that their standard does.
EXACT_FORMATS = {"date", "ipv4", "uuid", "base64", "byte", "json-pointer", *_ANY_TEXT}
INTEGER_FORMATS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
