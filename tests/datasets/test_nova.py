import pytest

from tests.datasets.chats import NOVA_ANSWER, NOVA_ASK, TOOL_SPEC, VERSION, blocks, tool_result, tool_use

THOUGHT = {"reasoningContent": {"reasoningText": {"text": "Hm."}}}
CONFIG = {"toolConfig": {"tools": [TOOL_SPEC]}}


def media(kind="image", form="png", **place):
    location = {"uri": "s3://maps/lima.png", "bucketOwner": "123456789012"} | place
    return {kind: {"format": form, "source": {"s3Location": location}}}


def asking(*content):
    return {"messages": [blocks("user", *content), NOVA_ANSWER]}


def answering(*content):
    return {"messages": [NOVA_ASK, blocks("assistant", *content)]}


def using(use, result):
    return CONFIG | {"messages": [NOVA_ASK, blocks("assistant", use), blocks("user", result), NOVA_ANSWER]}


@pytest.mark.parametrize(
    "row",
    [
        asking(media(), "Where?"),
        answering(THOUGHT, "Peru"),
        using(tool_use("a"), tool_result("a", content=[{"json": {}}])),
    ],
)
def test_what_the_validator_accepts_passes(check, row):
    report = check([VERSION | row], nova=True)
    assert (report.errors, report.warnings) == ([], [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking("Hi") | {"schemaVersion": "2024"}, "'schemaVersion' is not"),
        (asking("Log. Bot: hi"), "reserved marker 'Bot:'"),
        (asking("Hi") | {"system": [{"text": "End with [EOS]"}]}, "reserved marker '[EOS]'"),
        (asking(media(form="bmp")), "'format' other than gif"),
        (asking(media(bucketOwner=None)), "'bucketOwner'"),
        (asking(media(uri="s3://maps/old lima.png")), "has a 'uri' that is not"),
        (asking(*[media()] * 11), "more than 10 image"),
        (asking(media(), media("video", "mp4")), "more than one of pictures"),
        (asking({"type": "image_url", "image_url": {"url": "s3://maps/a.png"}}), "does not hold exactly one of"),
        (asking(THOUGHT, "Hi"), "not in a message of the assistant"),
        (answering(media(), "Here"), "not in a message of the user"),
        (answering({"reasoningContent": {"text": "Hm."}}, "Peru"), "reasoningText"),
        (answering(tool_use("a")), "'toolConfig' lists no tools"),
        (using(tool_use(" "), tool_result(" ")), "no 'toolUseId' of its own"),
        (using(tool_use("a", input="{}"), tool_result("a")), "are not a JSON object"),
        (using(tool_use("a", name="globe"), tool_result("a")), "not among the row's tools"),
        (using(tool_use("a"), tool_result("b")), "no call with its id"),
        (using(tool_use("a"), tool_result("a", content=[])), "a 'content' that lists"),
        (asking("Hi") | {"toolConfig": {"tools": [TOOL_SPEC] * 2}}, "lists 'atlas' twice"),
        (asking("Hi") | {"toolConfig": {"tools": [{"toolSpec": {"name": "atlas"}}]}}, "lacks a name, a description"),
        ({"messages": [blocks("system", "Be brief."), NOVA_ASK, NOVA_ANSWER]}, "goes in the row's 'system'"),
        ({"messages": [NOVA_ASK, NOVA_ASK, NOVA_ANSWER]}, "'messages[1]' is out of turn"),
        ({"messages": [NOVA_ASK | {"name": "Ana"}, NOVA_ANSWER]}, "'messages[0].name' is not a message's field"),
    ],
)
def test_what_the_validator_refuses_warns(check, row, message):
    report = check([VERSION | asking("Where is Cusco?"), VERSION | row], nova=True)
    assert report.errors == []
    assert any("line 2: " in warning and message in warning for warning in report.warnings), report.warnings


def test_a_part_that_only_some_rows_have_warns(check):
    (warning,) = check([VERSION | asking("a"), VERSION | asking("b") | {"system": [{"text": "s"}]}], nova=True).warnings
    assert "Converse; Converse with system. AWS's validator" in warning
