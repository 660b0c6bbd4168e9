import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dpfix.bot.markdown import block, code, prose

PIECES = [*"`*_[]()<>\\!#|~&-+=:.$ \n\rax1", "```", "<!--", "@team", "#12", "&amp;", "www.", "://"]
awkward_text = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=300)
parser = MarkdownIt().enable(["strikethrough", "table"])


@seeded
@given(awkward_text)
def test_prose_is_only_text_and_code(text):
    tokens = parser.parse(prose(text))
    assert [token.type for token in tokens] in ([], ["paragraph_open", "inline", "paragraph_close"])
    parts = [child for token in tokens for child in token.children or ()]
    assert {part.type for part in parts} <= {"text", "code_inline"}
    assert not any("@" in part.content for part in parts if part.type == "text")
    shown = "".join(part.content for part in parts)
    assert "".join(shown.replace("`", "").split()) == "".join(text.replace("`", "").split())


@seeded
@given(awkward_text)
def test_nothing_ends_a_block_early(text):
    (token,) = parser.parse(block(text + "end\n", "suggestion"))
    assert token.content == text.replace("\r\n", "\n").replace("\r", "\n") + "end\n"


@pytest.mark.parametrize("path", ["a`b.py", "`a`", "__init__.py", "<b>.py", "a\n# b.py"])
def test_a_path_is_one_code_span(path):
    (span,) = parser.parseInline(code(path))[0].children
    assert (span.type, span.content) == ("code_inline", path.replace("\n", " "))


def test_a_path_that_is_not_utf8_can_be_sent():
    assert code("caf\udce9.py") == "`caf?.py`"


def test_quoted_code_in_a_message_stays_code():
    assert prose("use `x.device` in __init__") == r"use `x.device` in \_\_init\_\_"
