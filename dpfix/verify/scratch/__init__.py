"""A copy-on-write view of the file system, so that a run leaves the user's files as they were.

The real files are only ever read. `redirect` installs the view, and `store` describes its state
on disk. Once it is installed, `os`, `os.path` and `shutil` work on the view, in this package too;
`real` reaches the disk.
"""
