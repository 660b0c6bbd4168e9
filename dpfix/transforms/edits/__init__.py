"""The edits that fixes of every family are made of."""
