"""Which device a tensor or a module is on, and how a fix can name it."""
