"""What Python and torch code means for abstract values. Importing this registers the handlers."""

from dpfix.analysis.semantics import call_sites, expressions, statements

__all__ = ["call_sites", "expressions", "statements"]
