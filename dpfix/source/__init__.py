"""Files, encodings, notebooks, spans, edits and diffs."""
