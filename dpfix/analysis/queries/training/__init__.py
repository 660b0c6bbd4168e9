"""Which models a program trains, through which calls, and on which batches."""
