"""Brings the content of an older file up to the current format, as JSON, before any of it is decoded."""

import importlib
import re
from typing import Any

from jaxsl.core.users_code import LIBRARIES
from jaxsl.files.names import NAMES
from jaxsl.files.settings import OWN_CODE

_DIGESTED = re.compile(r"(.*) #[0-9a-f]{16}")
_DATA = re.compile(r"an array|array of shape.*|list|tuple|set|frozenset|str|bytes|range|DataFrame|Series|Schema|_Held")


def migrate(content: Any, version: int) -> Any:
    for step in _STEPS[version - 1 :]:
        content = step(content)
    return content


def _identity_as_a_field(content: Any) -> Any:
    """1 to 2. The settings' text was one entry of a dict, and held digests of bytecode, which are now dropped."""
    is_fit = "dict" in content
    holder = content if is_fit else content["fields"]["settings"]
    entries = dict(holder["dict"])
    lines = entries.pop("identity", {"dict": []})["dict"]
    holder["dict"] = list(entries.items())
    saved = entries["fit"] if is_fit else content
    texts = {path: _without_bytecode(text) for path, text in lines}
    settings = {"dict": list((texts if is_fit else _with_centring_marked(texts)).items())}
    saved["fields"]["identity"] = {"class": "Identity", "fields": {"settings": settings, "functions": None}}
    return saved


def _without_bytecode(text: str) -> str:
    if not (match := _DIGESTED.fullmatch(text)) or _DATA.fullmatch(name := match[1]):
        return text
    is_known = name in NAMES or any(name in vars(importlib.import_module(module)) for module in LIBRARIES)
    return name if is_known else OWN_CODE


def _with_centring_marked(texts: dict[str, str]) -> dict[str, str]:
    """Version 1 centred standardised columns even with no free intercept. Such fits must not mix with right ones."""

    def was_wrong(model: str) -> bool:
        return texts.get(f"{model}.intercept") == "False" or texts.get(f"{model}.penalize_intercept") == "True"

    standardised = [path for path, text in texts.items() if path.endswith(".standardize") and text == "True"]
    return texts | {path: "True, but wrongly centred" for path in standardised if was_wrong(path.rpartition(".")[0])}


_STEPS = [_identity_as_a_field]
"""Step `i`, counted from 1, takes version `i` to the next."""

FORMAT_VERSION = len(_STEPS) + 1
