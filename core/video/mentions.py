"""Resolves a shot's @names against the cast, and builds its final prompt."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple
from unicodedata import normalize

from .shots import (
    MAX_NAME_LENGTH,
    NAME_PUNCTUATION,
    NOBODY,
    clean_text,
    fold_name,
    is_name_character,
    normalize_name,
)

_AT_SIGN = re.compile("[@＠]{1,2}")
_DOMAIN = re.compile(r"[a-z0-9-]+\.[a-z]{2}")
# Scripts in which a word may follow a name with no space: Thai, Lao, Myanmar, Khmer and CJK.
_UNSPACED_SCRIPT = re.compile(
    "[\\u0e00-\\u0eff\\u1000-\\u109f\\u1780-\\u17ff\\u3005-\\ud7ff\\uf900-\\ufaff\\uff66-\\uffdc"
    "\\U00020000-\\U0003ffff]"
)
_CLAUSE_END = re.compile(r"(?<=[,.;!?])(?=\s)|(?<=[\n，。；、！？])")
_ARTICLE = re.compile(r"(?:an?|the) ", re.IGNORECASE)


class ShotPrompt(NamedTuple):
    """`characters` is None if the shot names none, and empty if it shows nobody."""

    text: str
    characters: tuple[str, ...] | None


def parse_characters(text: str) -> tuple[str, ...] | None:
    """Return the names in a list such as '@anna, bob': None if blank, and empty for 'nobody'."""
    entries = re.findall(r"[^\s,;、@\[\]]+", fold_name(clean_text(text)))
    if NOBODY not in entries:
        return tuple(dict.fromkeys(map(normalize_name, entries))) or None
    if set(entries) != {NOBODY}:
        raise ValueError(f"characters is {text[:80]!r}. List either names or {NOBODY}.")
    return ()


def check_no_mentions(text: str, shot_label: str) -> None:
    """Reject an @name in the `text` of a shot that shows nobody."""
    for _, word in _find_at_signs(text):
        if word:
            raise ValueError(f"{shot_label} shows {NOBODY}, but names @{word}. Remove either.")


def build_prompt(
    prefix: str, text: str, characters: tuple[str, ...] | None, descriptions: Mapping[str, str]
) -> ShotPrompt:
    """Return a sentence that describes each character, then `prefix` and `text` with plain names.

    `characters` are in the shot even if unmentioned. A description is not inserted at its mention,
    where it would split a possessive or become part of quoted speech.
    """
    if characters == ():
        prefix = _remove_clauses_with_mentions(prefix)
    for name in characters or ():
        if name not in descriptions:
            raise _build_unknown_name_error(name, descriptions)
    prefix, prefix_names = _replace_mentions(prefix, descriptions)
    text, text_names = _replace_mentions(text, descriptions)
    display_names = {name: _format_name(name) for name in characters or ()}
    display_names |= prefix_names | text_names

    sentences = []
    for name, display_name in display_names.items():
        try:
            description, _ = _replace_mentions(clean_text(descriptions[name]).strip(), descriptions)
        except ValueError as error:
            raise ValueError(f"in the description of {name}, {error}") from None
        if description:
            sentences.append(_format_description(display_name, description))
        elif name not in prefix_names | text_names:
            sentences.append(display_name)

    prompt = ""
    for part in filter(None, [*sentences, prefix, text]):
        period = "." if prompt[-1:].isalnum() else ""
        prompt = f"{prompt}{period} {part}".strip()
    return ShotPrompt(prompt, tuple(display_names) or characters)


def _find_at_signs(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each @ with the word after it, and each @@ with ''. Skips e-mail addresses and '@5'."""
    for sign in _AT_SIGN.finditer(text):
        if len(sign[0]) == 2:
            yield sign, ""
            continue
        previous = text[sign.start() - 1] if sign.start() else " "
        is_address = is_name_character(previous) and (
            not _UNSPACED_SCRIPT.match(previous) or _DOMAIN.match(text, sign.end())
        )
        if (word := _read_word(text, sign.end())) and not is_address:
            yield sign, word


def _read_word(text: str, start: int) -> str:
    """Return the longest text at index `start` that has the syntax of a name."""
    # A longer word matches no name, even after NFKC composes its characters.
    candidate, word = text[start : start + 4 * MAX_NAME_LENGTH], ""
    if not candidate[:1].isalpha():
        return word
    for index, character in enumerate(candidate):
        if is_name_character(character):
            word = candidate[: index + 1]
        elif character not in NAME_PUNCTUATION or len(word) < index:
            break
    return word


def _match_name(word: str, names: Collection[str]) -> str:
    """Return the longest prefix of `word` that is one of `names` and ends at a word boundary."""
    for length in range(len(word), 0, -1):
        # A hyphen is no boundary: @anna-marie must not select anna.
        is_boundary = (
            length == len(word)
            or word[length] in "'’"
            or _UNSPACED_SCRIPT.search(word[length - 1 : length + 1])
        )
        if is_boundary and fold_name(word[:length]) in names:
            return word[:length]
    raise _build_unknown_name_error(re.sub("['’]s$", "", word), names)


def _build_unknown_name_error(name: str, names: Collection[str]) -> ValueError:
    if fold_name(name) == NOBODY:
        return ValueError(f"@{name} is not a name. Write [{NOBODY}], or set a Shot's characters.")
    cast = f"The cast has {', '.join(names)}" if names else "No cast is connected to the sampler"
    return ValueError(f"@{name[:80]} is an unknown name. {cast}. Write @@ for a literal @.")


def _replace_mentions(text: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return `text` with plain names, and the first spelling of each name that it mentions."""
    replaced, position, display_names = "", 0, dict[str, str]()
    for sign, word in _find_at_signs(text):
        if word:
            spelling = _match_name(word, names)
            replacement = display_names.setdefault(fold_name(spelling), _format_name(spelling))
        else:
            spelling, replacement = "", sign[0][0]
        replaced += text[position : sign.start()] + replacement
        position = sign.end() + len(spelling)
    return replaced + text[position:], display_names


def _remove_clauses_with_mentions(text: str) -> str:
    clauses = _CLAUSE_END.split(text)
    kept = [clause for clause in clauses if not any(word for _, word in _find_at_signs(clause))]
    return "".join(kept).strip()


def _format_name(name: str) -> str:
    """Return 'Anna Marie' for 'anna_marie'. A name with a capital letter keeps its case."""
    name = normalize("NFKC", name)
    return (name.title() if name.islower() else name).replace("_", " ")


def _format_description(display_name: str, description: str) -> str:
    """Return a sentence such as 'Anna is a tall woman', or 'Anna, red hair'."""
    if re.match(rf"{re.escape(display_name)}\b", description, re.IGNORECASE):
        return description
    if _ARTICLE.match(description):
        return f"{display_name} is {description[0].lower()}{description[1:]}"
    return f"{display_name}, {description}"
