import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from temporal_id.core.video.mentions import build_prompt, parse_characters
from temporal_id.core.video.shots import normalize_name

DESCRIPTIONS = {"anna": "A woman with red hair", "bob": "tall, grey beard.", "cat": ""}
ANNA = "Anna is a woman with red hair."
NAMES = dict.fromkeys(["anna", "anna-marie", "jo_ann", "o'brien", "安", "安娜", "안나", "zoë"], "")


@pytest.mark.parametrize(
    ("text", "expected", "characters"),
    [
        ("@Anna's hat, @anna’s coat", "Anna's hat, Anna’s coat", ("anna",)),
        ("(@anna:1.2), @anna--then @anna.", "(Anna:1.2), Anna--then Anna.", ("anna",)),
        ("@anna-marie and ＠ＡＮＮＡ", "Anna-Marie and ANNA", ("anna-marie", "anna")),
        ("@jo_ann/@o’brien's dog", "Jo Ann/O’Brien's dog", ("jo_ann", "o'brien")),
        ("看着@安娜和@anna在走路", "看着安娜和Anna在走路", ("安娜", "anna")),
        ("@안나가 걷는다", "안나가 걷는다", ("안나",)),
        ("@Zoe\u0308 waves", "Zoë waves", ("zoë",)),
        ("a sign reads @@anna", "a sign reads @anna", None),
    ],
)
def test_mentions_become_plain_names(text, expected, characters):
    assert build_prompt("", text, None, NAMES) == (expected, characters)


@pytest.mark.parametrize(
    "text", ["bob@anna.com", "josé@anna", "用户@example.com", "4K @24fps", "tea @ noon @"]
)
def test_other_at_signs_are_text(text):
    assert build_prompt("", text, None, NAMES) == build_prompt("", text, None, {}) == (text, None)


@pytest.mark.parametrize(
    ("prefix", "text", "listed", "expected", "characters"),
    [
        ("A fox", "runs", None, "A fox. runs", None),
        ("A fox,", "running", None, "A fox, running", None),
        ("A fox", "", None, "A fox", None),
        ("", "@anna sits. @anna waves", None, f"{ANNA} Anna sits. Anna waves", ("anna",)),
        ("", "@bob sits", ("anna",), f"{ANNA} Bob, tall, grey beard. Bob sits", ("anna", "bob")),
        ("", "@cat sits", ("cat",), "Cat sits", ("cat",)),
        ("", "a garden", ("cat",), "Cat. a garden", ("cat",)),
        ("Noir, @anna", "waves", None, f"{ANNA} Noir, Anna. waves", ("anna",)),
        ("@anna wears a coat. Noir, f/1.8", "a lake", (), "Noir, f/1.8. a lake", ()),
    ],
)
def test_prompt_describes_each_character_once(prefix, text, listed, expected, characters):
    assert build_prompt(prefix, text, listed, DESCRIPTIONS) == (expected, characters)


def test_name_in_a_description_adds_no_character():
    descriptions = DESCRIPTIONS | {"cat": "Cat belongs to @anna"}
    prompt = build_prompt("", "@cat sits", None, descriptions)
    assert prompt == ("Cat belongs to Anna. Cat sits", ("cat",))
    with pytest.raises(ValueError, match="description of cat, @eve is an unknown name"):
        build_prompt("", "@cat sits", None, {"cat": "@eve's cat"})


@pytest.mark.parametrize(
    ("text", "listed", "message"),
    [
        ("@Eve's hat", None, "@Eve is an unknown name. The cast has anna, bob, cat."),
        ("@annabel", None, "@annabel is an unknown"),
        ("@anna-marie", None, "@anna-marie is an unknown"),
        ("waves", ("eve",), "@eve is an unknown"),
        ("@nobody", None, r"Write \[nobody\]"),
    ],
)
def test_unknown_name_is_rejected(text, listed, message):
    with pytest.raises(ValueError, match=message):
        build_prompt("", text, listed, DESCRIPTIONS)


def test_character_list_formats():
    for text in ("anna, bob", "@Anna @Bob anna", "＠anna，＠bob；", "anna、bob\n", "@anna@bob"):
        assert parse_characters(text) == ("anna", "bob")
    assert parse_characters(" ,") is None
    assert parse_characters("Nobody") == parse_characters("[nobody]") == ()
    with pytest.raises(ValueError, match="either names or nobody"):
        parse_characters("anna, nobody")


NAME_CHARACTERS = st.characters(categories=["L", "M", "N"]) | st.sampled_from("-'_ ")


@given(st.text(NAME_CHARACTERS, max_size=8))
@example("--b")
def test_every_valid_name_can_be_mentioned_and_listed(suffix):
    try:
        name = normalize_name(f"a{suffix}")
    except ValueError:
        return
    assert build_prompt("", f"sees @{name}, too", None, {name: ""}).characters == (name,)
    assert parse_characters(name) == (name,)


@given(st.text("@an.安 '-_\n"))
def test_doubling_every_at_sign_preserves_the_text(text):
    assert build_prompt("", text.replace("@", "@@"), None, {}) == (text.strip(), None)
