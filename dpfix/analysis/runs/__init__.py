"""Where interpretation starts, with what arguments, and which starts concern a file."""
