"""The module is a dataset transform that only ever sees CPU tensors."""
import torch
import torch.nn as nn
from torch.utils.data import Dataset, DataLoader

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class AddNoise(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, img):
        return img + 0.1 * torch.randn(img.size())


class Images(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.transform(torch.ones(4))


model = nn.DataParallel(nn.Linear(4, 2).to(device))
for batch in DataLoader(Images(AddNoise()), 4):
    assert model(batch).shape == (4, 2)
