"""Discovery, settings, suppression, the worker pool and the fix loop."""
