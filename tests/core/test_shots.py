import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from temporal_id.core.video.shots import Shot, check_no_tags, normalize_name, parse_shots

TIME_FORMATS = {
    5: "5|5s|5 s|5 S|5sec|5 seconds|0:05|00:05|0:00:05|0:05s|[5s]|(0:05)|at 5s|- 5s|**5s**|５|5秒"
    "|5-10|5s–10s|5 to 10 s|[0:05 - 0:10]|00:00:05,000 --> 00:00:10,000",
    5.5: "5,5|5.5|5,5s|5.50 s|0:05.5|0:05,5",
    90: "90|1:30|1m30s|1m30|1 min 30 s|1.5 min|1,5m",
}


@pytest.mark.parametrize("seconds", TIME_FORMATS)
def test_time_formats_and_separators(seconds):
    for time in TIME_FORMATS[seconds].split("|"):
        for separator in (" ", ": ", ":", " - ", " — ", "\t", ", ", "; ", " | ", "：", " -> "):
            shots = parse_shots(f"0 sits\n{time}{separator}makes tea")
            end = 10 if "10" in time else None
            assert shots[1] == Shot(seconds, "makes tea", end=end), (time, separator)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("5: 2 people dance", Shot(5, "2 people dance")),
        ("5 sits", Shot(5, "sits")),
        ("5 cut the cake", Shot(5, "cut the cake")),
        ("5 cut-out dolls", Shot(5, "cut-out dolls")),
        ("5 cut to a café", Shot(5, "a café", cut=True)),
        ("5s: CUT TO: a café", Shot(5, "a café", cut=True)),
        ("5s cut: a café", Shot(5, "a café", cut=True)),
        ("5s (cut) a café", Shot(5, "a café", cut=True)),
        ("5 a café [Cut]", Shot(5, "a café", cut=True)),
        ("5 [start 2]: a café", Shot(5, "a café", cut=True, image=1)),
        ("5 a [image: 1] café", Shot(5, "a café", cut=True, image=0)),
        ("5 waves [refs 3, 1 and 3][ref2]", Shot(5, "waves", references=(2, 0, 1))),
        ("5 waves [End: image 3]", Shot(5, "waves", end_image=2)),
        ("5 [model 2] waves [seed=7]", Shot(5, "waves", model_number=2, seed=7)),
        ("5 waves [Model_2][ strength: 0,5 ]", Shot(5, "waves", model_number=2, strength=0.5)),
        ("5 waves [strength .5]", Shot(5, "waves", strength=0.5)),
        (f"5 waves [strength 0] [seed {2**64 - 1}]", Shot(5, "waves", seed=2**64 - 1, strength=0)),
        ("5 [Nobody] cut to a lake", Shot(5, "a lake", cut=True, shows_nobody=True)),
        ("5 nobody waves", Shot(5, "nobody waves")),
        ("5:\nwaves,\n  and smiles", Shot(5, "waves, and smiles")),
    ],
)
def test_cuts_images_and_text(line, expected):
    assert parse_shots(f"0 sits\n{line}", image_count=3)[1:] == [expected]


@pytest.mark.parametrize("time", ["0s:", "0s", "0", "0:00", "[0s]"])
@pytest.mark.parametrize(
    "text", ["80s style hair", "20 years old", "5 m tall", "10:30 at night", "[2s-4s] she spins"]
)
def test_indented_line_is_text(time, text):
    assert parse_shots(f"{time} a woman,\n  {text}") == [Shot(0, f"a woman, {text}")]


def test_indentation_is_relative_to_the_previous_shot():
    shots = parse_shots("   0s: sits\n   5s: waves,\n\t\t\t\t70s decor\n  10s: bows")
    assert shots == [Shot(0, "sits"), Shot(5, "waves, 70s decor"), Shot(10, "bows")]


@pytest.mark.parametrize(
    "text",
    [
        "(smiles:1.2) [softly] at 7s, in 16:9, for 5 seconds, 80s style",
        "[Negative list] no logos",
        "music of the 80s: synths",
        "<Subject 1> is the fox in <Picture 2>, and moves as in <Video 1>",
        "says <d>[English] Look: 2 owls</d><|cutoff|>",
        "[reference generation] [Shot 1] A fox. [Shot 2] At 00:01.500, it jumps",
        "[VISUAL]: a fox [SPEECH]: hello [SOUNDS]: rain [Segment 2] [Camera: pan left]",
        "Action: [0s-1.5s] it sits; [1.5s-4s] Shot 2: it runs. A bell at 2.5s.",
        "Shot 1 (0.0s-0.8s): it sits. Shot 2 (0.8s-1.8s): it runs",
        "A fox. 0-3 seconds: it sits. 3-5 seconds: it runs",
    ],
)
def test_model_prompt_syntax_is_preserved(text):
    assert parse_shots(f"0s: {text}\n9s: waits,\n  {text}") == [
        Shot(0, text),
        Shot(9, f"waits, {text}"),
    ]
    check_no_tags(text, "character")


@pytest.mark.parametrize(
    "tag",
    "[end 2s]|[strength 50%]|<lora:x:1>|[seed -1]|[model hero]|[LoRA: hero]|[end]|[strat 1]"
    "|[cfg: 3]|[hold 2s]"
    "|[start one]|[cut 2]|[ref]|[ref 1|[ref 1-2]|<hypernet:x:1>|[negative: blur]".split("|"),
)
def test_unsupported_tag_is_rejected_by_name(tag):
    with pytest.raises(ValueError, match=f"line 2 .*: {re.escape(tag)} is not a supported tag"):
        parse_shots(f"0s: sits\n5s: waves {tag}", image_count=2)
    with pytest.raises(ValueError, match=f"character contains the tag {re.escape(tag)}"):
        check_no_tags(f"A fox {tag}", "character")


def test_first_shot_has_no_cut():
    assert parse_shots("0 cut to a café [start 1]", 1) == [Shot(0, "a café", image=0)]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (" \n# later", "shots is empty"),
        ("sits\nstands", "line 1 .*no time"),
        ("1. sits\n2. stands", "line 1 .*Start it at 0"),
        ("0 sits\r\n\r\nShot 2 (5s): stands", "line 3 .*no time"),
        ("0 sits\n35mm film", "line 2 .*no time"),
        ("0 sits\n0:75 stands", "line 2 .*no time"),
        ("0 sits\n48 frames: stands", "line 2 .*no time"),
        ("0 sits\n-5 stands", "line 2 .*no time"),
        ("0 sits\n5 stands\n5 waves", "line 3 .*in order"),
        ("0-5 sits\n8-10 stands", "line 2 .*ends at 5 s"),
        ("0 sits\n5 - 2 people dance", "line 2 .*colon"),
        ("0 sits [start 3]", "line 1 .*no image 3: images has 2"),
        ("0 sits [ref 0]", "line 1 .*numbered from 1"),
        ("0 sits [start 1, 2]", "line 1 .*2 start images"),
        ("0 sits [end 1] [end 2]", "line 1 .*2 end images"),
        ("0 sits [end 3]", "line 1 .*no image 3: images has 2"),
        ("0 sits [seed 1] [seed 2]", r"line 1 .*2 \[seed\] tags"),
        (f"0 sits [seed {2**64}]", f"line 1 .*seed is {2**64}, but"),
        ("0 sits [strength 21]", "line 1 .*strength is 21, but must be from 0 to 20"),
        ("0 sits [model 0]", "line 1 .*model_0 is not connected"),
        ("0 sits <lora:hero:1>", r"line 1 .*Load LoRA.*\[model 1\]"),
        ("0s: a woman,\n80s style hair", "line 2 .*80s is ambiguous"),
        ("0s:\n3 dogs run in", "line 2 .*3 is ambiguous"),
        ("0s: walks, 5s: turns", "line 1 .*'5s:' starts another shot"),
        ("0s: walks 0:05: turns", "line 1 .*'0:05:' starts another shot"),
        ("0s: walks\n  5s: turns", "line 1 .*'5s:' starts another shot"),
        ("0: walks; 5: turns", "line 1 .*'5:' starts another shot"),
        ("0s walks, 5.5s turns", "line 1 .*'5.5s' starts another shot"),
        ("0:00 - walks. 0:05 - turns", "line 1 .*'0:05 -' starts another shot"),
        ("[0s-2s] walks; [2s-5s] turns", r"line 1 .*'\[2s-5s\]' starts another shot"),
    ],
)
def test_errors_name_the_line(schedule, message):
    with pytest.raises(ValueError, match=message):
        parse_shots(schedule, image_count=2)


@st.composite
def generate_shots(draw):
    tenths = sorted(draw(st.sets(st.integers(1, 36000), max_size=5)))
    words = st.lists(st.sampled_from(["sits", "café", "跳舞", "cuts", "to", "a,b"]), min_size=1)
    indices = st.lists(st.integers(0, 3), unique=True).map(tuple)
    return [
        Shot(t / 10, " ".join(draw(words)), t > 0 and draw(st.booleans()), None, draw(indices))
        for t in [0, *tenths]
    ]


@given(generate_shots(), st.data())
def test_formatting_does_not_change_the_shots(shots, data):
    def choose_variant(*choices):
        return data.draw(st.sampled_from(choices))

    schedule, indent = choose_variant("", "\ufeff", "\n", "# plan\n"), choose_variant("", " ", "\t")
    for shot in shots:
        clock = f"{int(shot.start // 60)}:{shot.start % 60:04.1f}"
        time = choose_variant(f"{shot.start}", f"{shot.start} s", clock).replace(
            ".", choose_variant(".", ",")
        )
        cut = choose_variant("cut to ", "[cut] ", "CUT: ") * shot.cut
        tags = "".join(f" [ref {index + 1}]" for index in shot.references)
        line = f"{time}{choose_variant(':', '')} {cut}{shot.text}{tags}{choose_variant('', ' ')}"
        schedule += indent + line.replace(" ", choose_variant(" ", "  ", "\xa0", "\t", "\u3000"))
        schedule += choose_variant("\n", "\r\n", "\r", "\n \n", "\n// note\n")
    parsed = parse_shots(schedule, image_count=4)
    assert [shot._replace(start=round(shot.start, 6)) for shot in parsed] == shots


TOKENS = [*"0159:,.-[]()<> \tsm#٣²ſİ", "0 ", "7s:", "cut", "to", "[ref", "[start", "1]", "9" * 5000]


@settings(max_examples=300)
@given(st.text() | st.lists(st.sampled_from(TOKENS)).map("".join))
def test_arbitrary_text_affects_only_its_own_shot(fragment):
    fragment = " ".join(fragment.splitlines())
    schedule = f"0s: sits\n5s: waves {fragment}\n9s: bows"
    try:
        shots, message = parse_shots(schedule, image_count=2), ""
    except ValueError as error:
        shots, message = [], str(error)
    if message:
        # Only a tag or a timestamp is a reason to reject text.
        assert re.search(r"[\[<]|\d.*[:：]", fragment)
        assert message.startswith("shots, line 2 ")
        assert len(message) < 900
    else:
        assert [shot.start for shot in shots] == [0, 5, 9]
        assert (shots[0].text, shots[1].text[:5], shots[2].text) == ("sits", "waves", "bows")


@given(st.text(st.characters(exclude_characters="[<:：", exclude_categories=["Cs"])))
def test_text_without_tags_or_colons_is_accepted(fragment):
    text = " ".join(f"waves {fragment}".splitlines())
    shots = parse_shots(f"0s: sits\n5s: {text}\n9s: bows")
    assert [shot.start for shot in shots] == [0, 5, 9]
    assert shots[1].text.startswith("waves")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" @Anna  Marie ", "anna_marie"),
        ("\ufeff＠ＡＮＮＡ", "anna"),
        ("Zoe\u0308-2", "zoë-2"),
        ("O’Brien", "o'brien"),
        ("Strauß", "strauss"),
        ("अनीता", "अनीता"),
        ("ｼﾞｮﾝ･ｽﾐｽ", "ジョン・スミス"),
    ],
)
def test_name_is_normalized(text, expected):
    assert normalize_name(text) == normalize_name(expected) == expected


@pytest.mark.parametrize("text", ["", "@", "2nd", "anna,bob", "anna-", "a@b", "🙂", "a" * 65])
def test_invalid_name_is_rejected(text):
    with pytest.raises(ValueError, match="not a valid name"):
        normalize_name(text)


def test_nobody_is_reserved():
    with pytest.raises(ValueError, match="reserved"):
        normalize_name("@Nobody")
