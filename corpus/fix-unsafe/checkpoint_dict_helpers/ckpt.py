"""Checkpoint helpers."""
import torch


def save_checkpoint(state, path):
    torch.save(state, path)


def load_checkpoint(model, path):
    state = torch.load(path, map_location="cpu")
    model.load_state_dict(state["state_dict"])
    return state["epoch"]
