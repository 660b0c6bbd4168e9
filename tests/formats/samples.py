"""Findings made by hand, for the parts that only present them."""

from dataclasses import replace

from dpfix.engine.findings import Finding, ProposedFix, Related, Skipped, TextEdit

ERROR = Finding(
    code="DPF101",
    severity="error",
    message="`device` is GPU 0 in every replica",
    path="models/net.py",
    line=13,
    column=46,
    end_line=13,
    end_column=52,
    related=(Related("config.py", 4, "the device comes from here"),),
    fix=ProposedFix("safe", "use `x.device`", (TextEdit(13, 46, 13, 46, "x."),)),
    advice="",
    fingerprint="a" * 20,
)
AWKWARD = replace(
    ERROR,
    code="DPF102",
    severity="portability",
    message="100% of\r\n::error::`layers[0](x)`",
    path="é, a:b #1.py",
    end_line=15,
    related=(),
    fix=replace(ERROR.fix, safety="unsafe"),
    advice="Pass the device in.",
    fingerprint="b" * 20,
)
SKIPPED = Skipped("old.py", "syntax error on line 3")
