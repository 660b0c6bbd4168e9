def restore(checkpoint, **parts):
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
