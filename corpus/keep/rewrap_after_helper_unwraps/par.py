def bare(model):
    while hasattr(model, "module"):
        model = model.module
    return model
