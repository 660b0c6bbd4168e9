"""What Python and torch code means for abstract values. Importing this registers the handlers."""

from dpfix.analysis.semantics import calls, expressions, statements

__all__ = ["calls", "expressions", "statements"]
