"""Parser for prompt schedules, one shot per line: `0:10 cut to a café [start 2] [ref 1, 3]`."""

import re
from collections.abc import Collection
from typing import NamedTuple
from unicodedata import category, normalize

NOBODY = "nobody"
MAX_NAME_LENGTH = 64
MAX_MODEL_COUNT = 32
MAX_SEED = 2**64 - 1
MAX_STRENGTH = 20.0
# Allowed inside a name, as in anna-marie, o'brien and ジョン・スミス.
NAME_PUNCTUATION = "-'’·・"

_USAGE = "Begin each shot with its time, as in '5s: turns and waves'"
_NUMBER = r"\d{1,6}(?:[.,]\d{1,6})?"
_SECONDS = r" ?(?:s|secs?|seconds?|秒)"
_TIME = (
    rf"(?:(?:\d\d?:)?\d{{1,3}}:[0-5]\d(?:[.,]\d{{1,6}})?(?:{_SECONDS})?"
    rf"|{_NUMBER} ?(?:m|mins?|minutes?)(?: ?{_NUMBER}{_SECONDS}|\d\d)?|{_NUMBER}(?:{_SECONDS})?)"
    # Excludes the prefixes of '35mm', '0:75' and '48 frames'.
    r"(?![\w%/]|[.,:]\d| ?(?:f|frames?|ms)\b)"
)
_TIMESTAMP = re.compile(
    rf"(?<![\w:])(?<!the )(?:[-*•] )?\**[\[(]?(?:at )?(?P<start>{_TIME})"
    rf"(?: ?(?:-->|[-–—−~]|to) ?(?P<end>{_TIME}))?[\])]?(?::?\*\*| ?[:：]| [-–—](?= ))?",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"^(?:[ :：,;.|=>–—]|-(?![^ >-]))+")
_CUT = re.compile(r"(?:hard )?(?:cut to\b|cut(?= ?(?:[:：,;.|–—]|- |$))|\(cut\))", re.IGNORECASE)
_TAG = re.compile(
    r"\[ ?(?:(?P<cut>cut(?: to)?)|(?P<nobody>no ?body|no[ -]one)"
    r"|(?P<image_tag>start|end|image|picture|ref(?:erence)?s?)[ :=#]*"
    r"(?:(?:image|picture)s? ?)?(?P<numbers>\d{1,6}(?:(?:[ ,]|and)+\d{1,6})*)"
    r"|model[ :=#_]*(?P<model>\d{1,6})|seed[ :=#]*(?P<seed>\d{1,30})"
    rf"|strength[ :=]*(?P<strength>{_NUMBER}|\.\d{{1,6}})) ?\]",
    re.IGNORECASE,
)
_TAG_EXAMPLES = (
    "[cut], [start 1], [end 2], [ref 2, 3], [nobody], [model 2], [seed 7], [strength 0.5]"
)
_LORA_USAGE = (
    "Load the LoRA with a Load LoRA node, and connect its MODEL to a Shot node's model, "
    "or to Prompt Schedule's model_1 and write [model 1]."
)
# A setting's name, [name number] or <name:value>. Models read [Shot 2], [0s-2s] and <Picture 1>.
_ANY_TAG = re.compile(
    r"[\[<] ?(?:(?:cut|start|end|refs?|lora|model|seed|strength)(?![a-z])|negative:)[^][<>]*[]>]?"
    r"|\[ ?nobody ?\]"
    r"|\[ ?(?!(?:shot|segment|scene|subject|speaker)\b)[^\W\d][^\[\]]*[ :=]-?[\d.,]+ ?[s%]? ?\]"
    r"|<\w+:[^<>]*>",
    re.IGNORECASE,
)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))


class Shot(NamedTuple):
    """Times are in seconds. `image`, `references` and `end_image` are zero-based image indices."""

    start: float
    text: str
    cut: bool = False
    image: int | None = None
    references: tuple[int, ...] = ()
    end_image: int | None = None
    # The end of a range such as '10s-15s'.
    end: float | None = None
    model_number: int | None = None
    seed: int = 0
    strength: float = 1.0
    shows_nobody: bool = False


def parse_shots(
    schedule: str,
    image_count: int = 0,
    model_numbers: Collection[int] = range(1, MAX_MODEL_COUNT + 1),
) -> list[Shot]:
    """Return the shots in order. The first starts at 0 and has no cut."""
    shots: list[Shot] = []
    previous = None
    for line_number, entry in _split_entries(clean_text(schedule)):
        try:
            if not (timestamp := _TIMESTAMP.match(entry)):
                raise ValueError(f"it begins with no time. {_USAGE}, or indent it if it is text.")
            _check_order(timestamp, previous)
            _check_single_shot(timestamp)
            shot = _parse_shot(timestamp, image_count)
            if shot.model_number is not None and shot.model_number not in model_numbers:
                raise ValueError(f"model_{shot.model_number} is not connected. Connect a MODEL.")
        except ValueError as error:
            raise ValueError(f"shots, line {line_number} ({entry[:60]!r}): {error}") from None
        shots.append(shot if shots else shot._replace(cut=False))
        previous = timestamp
    if not shots:
        raise ValueError(f"shots is empty. {_USAGE}.")
    return shots


def clean_text(text: str) -> str:
    """Return `text` in NFC, without invisible characters."""
    return normalize("NFC", text.translate(_INVISIBLE))


def check_no_tags(text: str, input_name: str) -> None:
    if tag := _ANY_TAG.search(text):
        usage = _LORA_USAGE if "lora" in tag[0].lower() else "Use a schedule line or a Shot input."
        message = f"{input_name} contains the tag {tag[0][:60]}, but supports no tags. {usage}"
        raise ValueError(message)


def check_shot_settings(seed: int, strength: float) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise ValueError(f"seed is {seed}, but must be from 0 to {MAX_SEED}.")
    if not 0 <= strength <= MAX_STRENGTH:
        raise ValueError(f"strength is {strength:g}, but must be from 0 to {MAX_STRENGTH:g}.")


def is_name_character(character: str) -> bool:
    """Whether it is a letter, combining mark, digit, underscore or zero-width (non-)joiner."""
    return category(character)[0] in "LMN" or character in "_＿\u200c\u200d"


def fold_name(text: str) -> str:
    """Return the form in which names are compared."""
    return normalize("NFKC", normalize("NFKC", text).casefold()).replace("’", "'")


def normalize_name(text: str) -> str:
    """Return a character's name as shots match it: '@Anna Marie' gives 'anna_marie'."""
    name = "_".join(fold_name(clean_text(text)).strip().removeprefix("@").split())
    if name == NOBODY:
        raise ValueError(f"The name {NOBODY!r} is reserved for shots with no character.")
    parts = re.split(f"[{NAME_PUNCTUATION}]", name)
    if not (
        name[:1].isalpha()
        and len(name) <= MAX_NAME_LENGTH
        and all(part and all(map(is_name_character, part)) for part in parts)
    ):
        raise ValueError(
            f"{text[:80]!r} is not a valid name. Begin with a letter, and use at most "
            f"{MAX_NAME_LENGTH} letters, digits, underscores, inner hyphens and apostrophes."
        )
    return name


def _split_entries(schedule: str) -> list[tuple[int, str]]:
    """Return each shot's line number and its text, including continuation lines."""
    entries: list[tuple[int, str]] = []
    shot_indent = 0
    for line_number, raw_line in enumerate(schedule.splitlines(), start=1):
        line, indent = " ".join(raw_line.split()), len(raw_line) - len(raw_line.lstrip())
        if not line or line.startswith(("#", "//")):
            continue
        may_continue = entries and (indent or _TIMESTAMP.fullmatch(entries[-1][1]))
        if may_continue and (indent > shot_indent or not _TIMESTAMP.match(line)):
            entries[-1] = entries[-1][0], f"{entries[-1][1]}\n{line}"
        else:
            entries.append((line_number, line))
            shot_indent = indent
    return entries


def _check_order(timestamp: re.Match[str], previous: re.Match[str] | None) -> None:
    start = parse_time(timestamp["start"])
    if timestamp["end"] and parse_time(timestamp["end"]) <= start:
        raise ValueError(f"the range {timestamp[0]} is empty. Put a colon after the start time.")
    if previous is None:
        if start:
            raise ValueError(f"the first shot starts at {start:g} s. Start it at 0.")
    # Below '0s:', the lines '3 dogs' and '80s style' may be text.
    elif previous[0][-1] == ":" and re.fullmatch(r"\d+|\d*[2-9]0s", timestamp[0]):
        raise ValueError(f"{timestamp[0]} is ambiguous. Add a colon to a time, or indent text.")
    elif start <= (previous_start := parse_time(previous["start"])):
        raise ValueError(f"the previous shot starts at {previous_start:g} s. List them in order.")
    # '0-4' followed by '5-9' counts whole seconds, and leaves no gap.
    elif previous["end"] and not 0 <= start - (end := parse_time(previous["end"])) <= 1:
        raise ValueError(f"it starts at {start:g} s, but the previous shot ends at {end:g} s.")


def _check_single_shot(timestamp: re.Match[str]) -> None:
    """Reject a second timestamp that has a unit and a colon, or the format of the first."""
    entry, first_format = timestamp.string, re.sub(_NUMBER, "0", timestamp[0])
    for other in _TIMESTAMP.finditer(entry, timestamp.end()):
        other_format = re.sub(_NUMBER, "0", other[0])
        starts_clause = entry.endswith((", ", "; ", ". ", "| "), 0, other.start())
        is_repeated = starts_clause and other_format == first_format != "0"
        if is_repeated or re.search(r"(?:[^\W\d]|:0) ?[:：]$", other_format):
            if not parse_time(other["start"]):
                return  # A timeline that restarts at 0 is addressed to the model.
            raise ValueError(f"{other[0]!r} starts another shot. Give it its own unindented line.")


def _parse_shot(timestamp: re.Match[str], image_count: int) -> Shot:
    text = " ".join(timestamp.string[timestamp.end() :].split())
    tags = list(_TAG.finditer(text))
    text = _SEPARATOR.sub("", " ".join(_TAG.sub(" ", text).split()))
    if unknown := _ANY_TAG.search(text):
        usage = _LORA_USAGE if "lora" in unknown[0].lower() else f"Use {_TAG_EXAMPLES}."
        raise ValueError(f"{unknown[0][:60]} is not a supported tag. {usage}")
    if cut_phrase := _CUT.match(text):
        text = _SEPARATOR.sub("", text[cut_phrase.end() :])

    starts, ends, references = _parse_image_tags(tags, image_count)
    models, seeds, strengths = (
        [tag[group] for tag in tags if tag[group]] for group in ("model", "seed", "strength")
    )
    model = _get_single_value(models, "[model] tags")
    seed = int(_get_single_value(seeds, "[seed] tags") or 0)
    strength = float((_get_single_value(strengths, "[strength] tags") or "1").replace(",", "."))
    check_shot_settings(seed, strength)
    return Shot(
        parse_time(timestamp["start"]),
        text,
        cut=bool(cut_phrase or starts) or any(tag["cut"] for tag in tags),
        image=_get_single_value(starts, "start images"),
        references=tuple(dict.fromkeys(references)),
        end_image=_get_single_value(ends, "end images"),
        end=parse_time(timestamp["end"]) if timestamp["end"] else None,
        model_number=None if model is None else int(model),
        seed=seed,
        strength=strength,
        shows_nobody=any(tag["nobody"] for tag in tags),
    )


def _parse_image_tags(
    tags: list[re.Match[str]], image_count: int
) -> tuple[list[int], list[int], list[int]]:
    """Return the zero-based indices of the start, end and reference images."""
    starts, ends, references = list[int](), list[int](), list[int]()
    for tag in tags:
        for number in map(int, re.findall(r"\d+", tag["numbers"] or "")):
            if not 1 <= number <= image_count:
                count = "is" if number == 0 else f"has {image_count},"
                raise ValueError(f"no image {number}: images {count} numbered from 1.")
            indices = {"end": ends, "ref": references}.get(tag["image_tag"][:3].lower(), starts)
            indices.append(number - 1)
    return starts, ends, references


def _get_single_value[T](values: list[T], description: str) -> T | None:
    if len(values) > 1:
        raise ValueError(f"it has {len(values)} {description}. Keep one.")
    return values[0] if values else None


def parse_time(time: str) -> float:
    parts = [float(part.replace(",", ".")) for part in re.findall(_NUMBER, time)]
    if "m" in time.lower() and len(parts) == 1:
        parts.append(0)
    return sum(part * 60**index for index, part in enumerate(reversed(parts)))
