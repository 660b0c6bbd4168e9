"""A project's files, imports and declarations, and where its code refers to what."""
