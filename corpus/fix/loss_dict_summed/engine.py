"""Training loop."""



def train_step(model, x, y):
    losses = model(x, y)
    total = sum(v for v in losses.values())
    total.backward()
    return total.item()
