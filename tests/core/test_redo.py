"""The texts that select windows, shots, takes and parts."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.video.parts import parse_part, split_into_parts
from temporal_id.core.video.redo import parse_pins, parse_redo, parse_take_counts
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.video.takes import (
    TakeHeader,
    find_shot,
    fit_pinned_shots,
    get_layout,
    measure_extent,
)

# Four shots of 8 s. Each has two windows, and its second begins to show at 5.06 s.
SCHEDULE = build_schedule(32, 16, 81, shots=[(8 * index, index > 0) for index in range(4)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("\ufeff 3, 5 = 42;\u00a0\uff17 8\r\n", {3: 1, 5: 42, 7: 1, 8: 1}),
        ("3,5", {3: 1, 5: 1}),
        ("3\u20135=2", {3: 2, 4: 2, 5: 2}),
        ("Shot 2", {3: 1, 4: 1}),
        ("shots 1 and 4", {1: 1, 2: 1, 7: 1, 8: 1}),
        ("shots 3 to 4=5, window 8=0, 1", {5: 5, 6: 5, 7: 5, 8: 0, 1: 1}),
        ("8s", {3: 1}),
        ("7.9 s=3", {2: 3}),
        ("window 1 shot 2", {1: 1, 3: 1, 4: 1}),
        ("0:14", {4: 1}),
        ("8-16s", {3: 1, 4: 1}),
        ("shot 1, 0:30 - 1:00", {1: 1, 2: 1, 8: 1}),
    ],
)
def test_redo_selects_windows_shots_and_times(text, expected):
    assert {index + 1: x for index, x in parse_redo(text, SCHEDULE).items()} == expected


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_redo, "9", "window 9, but they run from 1 to 8"),
        (parse_redo, "0", "window 0"),
        (parse_redo, "shot 5", "shot 5, which has no window"),
        (parse_redo, "5-3", "lower number first"),
        (parse_redo, "9s-3s", "earlier time first"),
        (parse_redo, "32s", "run from 0 to 32 s"),
        (parse_redo, "3,12s", "decimal point, or a space"),
        (parse_redo, "2.5", "'2.5'"),
        (parse_redo, "shot 12s", "'shot 12s'"),
        (parse_redo, "3, the end", "'the end'"),
        (parse_take_counts, "3", "takes has '3'"),
        (parse_take_counts, "2=0", "1 to 16"),
        (parse_take_counts, "5=2", "takes names shot 5"),
        (lambda text, _: parse_pins(text), "2=1a2b", "8-character take id"),
        (lambda text, _: parse_pins(text), "2=1a2b3c4d5", "pin has"),
        (lambda text, _: parse_part(text), "3/2", "part is '3/2'"),
    ],
)
def test_invalid_entry_is_named(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text, SCHEDULE)


def test_pins_and_take_counts_accept_common_spellings():
    assert parse_pins("2=1A2B3C4D;\nShot 10: 00000000,") == [(1, "1a2b3c4d"), (9, "00000000")]
    assert parse_take_counts("shot 2 x3, 4=2", SCHEDULE) == {1: 3, 3: 2}


@pytest.mark.parametrize(
    ("before", "index", "after", "expected"),
    [
        ("abc", 1, "xabc", 2),
        ("abc", 1, "bca", 0),
        ("abc", 1, "xyz", 1),
        ("abc", 1, "ac", None),
        ("abc", 1, "axyc", None),
        ("abcb", 3, "abcx", 3),
        ("abcb", 3, "axcb", 3),
        ("abcb", 3, "xyabcb", 5),
    ],
)
def test_pin_follows_its_shot_through_edits(before, index, after, expected):
    assert find_shot(TakeHeader(index, list(before), "", [], None), list(after), index) == expected


def schedule_shots(shots):
    starts = [0, *itertools.accumulate(seconds for seconds, _ in shots)]
    cuts = [False, *(cut for _, cut in shots[1:])]
    return build_schedule(starts[-1], 16, 81, shots=list(zip(starts, cuts, strict=False)))


def list_shot_windows(schedule, shot_index):
    return [window for window in schedule.windows if window.shot_index == shot_index]


durations = st.floats(1.5, 12)


@given(st.lists(st.tuples(durations, st.booleans()), min_size=2, max_size=6), durations, st.data())
def test_pinned_shot_keeps_its_windows_when_shot_1_changes_length(shots, seconds, data):
    before, after = schedule_shots(shots), schedule_shots([(seconds, False), *shots[1:]])
    indices = data.draw(st.sets(st.integers(1, len(shots) - 1), min_size=1))
    extents = {i: measure_extent(before, list_shot_windows(before, i)) for i in indices}
    assert fit_pinned_shots(before, extents).windows == before.windows
    fitted = fit_pinned_shots(after, extents)
    for index, extent in extents.items():
        windows = list_shot_windows(fitted, index)
        assert get_layout(windows) == get_layout(list_shot_windows(before, index))
        assert measure_extent(after, windows).length == extent.length


@given(st.text("0123456789sm:=-,. shotwind", max_size=12))
def test_any_redo_text_selects_existing_windows_or_is_refused(text):
    try:
        variations = parse_redo(text, SCHEDULE)
    except ValueError as error:
        assert str(error).startswith("redo ")  # noqa: PT017
    else:
        assert set(variations) <= set(range(SCHEDULE.window_count))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=7), st.integers(1, 5))
def test_parts_are_whole_scenes_and_balanced(durations, part_count):
    starts = [0, *itertools.accumulate(durations)]
    shots = [(start, start > 0) for start in starts[:-1]]
    windows = build_schedule(starts[-1], 16, 81, shots=shots).windows
    parts = split_into_parts(windows, part_count)
    assert len(parts) == part_count
    assert list(itertools.chain(*parts)) == windows
    assert all(part[0].overlap == 0 for part in parts if part)
    cuts = [window.index for window in windows if not window.overlap]
    best = min(
        max(end - start for start, end in itertools.pairwise([0, *inner, len(windows)]))
        for inner in itertools.combinations_with_replacement(cuts, part_count - 1)
    )
    assert max(map(len, parts)) == best
