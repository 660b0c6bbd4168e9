"""Working DistributedDataParallel programs in the common styles, for tests to put faults into."""

_IMPORTS = """\
import argparse
import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torch.utils.data.distributed import DistributedSampler
"""
_NET = """

class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.classes = classes
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.body(x)), y)
"""
_DATA = """

class Points(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], index % 3
"""

SCRIPT = {
    "main.py": _IMPORTS
    + _NET
    + """

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()
local_rank = int(os.environ["LOCAL_RANK"])
dist.init_process_group(backend="nccl")
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(32, 4), torch.arange(32) % 3)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = Net().to(device)
if os.path.exists("last.pt"):
    model.load_state_dict(torch.load("last.pt", map_location=device))
model = DDP(model, device_ids=[local_rank])
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        inputs, labels = inputs.to(device), labels.to(device)
        loss = criterion(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    total = loss.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(epoch, total.item())
        torch.save(model.module.state_dict(), "last.pt")
dist.destroy_process_group()
"""
}

TRAINER = {
    "main.py": _IMPORTS
    + _NET
    + _DATA
    + """

def setup(rank, world_size):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = "29517"
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=world_size)


class Trainer:
    def __init__(self, model, loader, gpu_id):
        self.gpu_id = gpu_id
        self.loader = loader
        self.model = model.to(gpu_id)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.first_epoch = 0
        if os.path.exists("snapshot.pt"):
            self.resume("snapshot.pt")
        self.model = DDP(self.model, device_ids=[gpu_id])

    def resume(self, path):
        snapshot = torch.load(path, map_location=f"cuda:{self.gpu_id}")
        self.model.load_state_dict(snapshot["model"])
        self.first_epoch = snapshot["epoch"]

    def save(self, epoch):
        snapshot = {"model": self.model.module.state_dict(), "epoch": epoch}
        torch.save(snapshot, "snapshot.pt")

    def run_batch(self, source, targets):
        self.optimizer.zero_grad()
        output = self.model(source)
        loss = F.cross_entropy(output, targets)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def run_epoch(self, epoch):
        self.loader.sampler.set_epoch(epoch)
        for source, targets in self.loader:
            source = source.to(self.gpu_id)
            targets = targets.to(self.gpu_id)
            loss = self.run_batch(source, targets)
        return loss

    def fit(self, epochs):
        for epoch in range(self.first_epoch, epochs):
            loss = self.run_epoch(epoch)
            if self.gpu_id == 0:
                self.save(epoch)
            dist.barrier()


def make_loader(dataset, batch_size):
    return DataLoader(dataset, batch_size=batch_size, sampler=DistributedSampler(dataset))


def worker(rank, world_size, epochs):
    setup(rank, world_size)
    trainer = Trainer(Net(), make_loader(Points(32), 8), rank)
    trainer.fit(epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    mp.spawn(worker, args=(gpus, 3), nprocs=gpus)
"""
}

PROJECT = {
    "models.py": _IMPORTS + _NET,
    "data.py": _IMPORTS
    + _DATA
    + """

def build_loaders(args):
    train_set, val_set = random_split(Points(48), [32, 16], torch.Generator().manual_seed(0))
    train_sampler = DistributedSampler(train_set) if args.distributed else None
    train_loader = DataLoader(
        train_set,
        batch_size=args.batch_size,
        shuffle=train_sampler is None,
        sampler=train_sampler,
    )
    return train_loader, DataLoader(val_set, batch_size=args.batch_size)
""",
    "utils.py": _IMPORTS
    + """

def init_distributed(args):
    if "RANK" not in os.environ:
        args.distributed, args.gpu = False, 0
        return
    args.distributed = True
    args.gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(args.gpu)
    dist.init_process_group(backend="nccl", init_method="env://")


def get_rank():
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    return dist.get_rank()


def is_main_process():
    return get_rank() == 0


def average(value):
    if not dist.is_initialized():
        return value
    value = value.clone()
    dist.all_reduce(value)
    return value / dist.get_world_size()


def save_checkpoint(state, folder):
    torch.save(state, os.path.join(folder, "best.pt"))
""",
    "engine.py": _IMPORTS
    + """import utils


def train_one_epoch(model, loader, optimizer, device):
    model.train()
    for step, batch in enumerate(loader):
        images = batch[0].to(device, non_blocking=True)
        target = batch[1].to(device, non_blocking=True)
        logits = model(images)
        loss = F.cross_entropy(logits, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    losses = [F.cross_entropy(model(x.to(device)), y.to(device)) for x, y in loader]
    return utils.average(torch.stack(losses).mean()).item()
""",
    "main.py": _IMPORTS
    + """import utils
from data import build_loaders
from engine import evaluate, train_one_epoch
from models import Net


def main(args):
    utils.init_distributed(args)
    device = torch.device(args.device)
    train_loader, val_loader = build_loaders(args)
    model = Net()
    model.to(device)
    bare = model
    if args.distributed:
        model = DDP(model, device_ids=[args.gpu])
        bare = model.module
    optimizer = torch.optim.AdamW(bare.parameters())
    if args.resume:
        checkpoint = torch.load(args.resume, map_location="cpu")
        bare.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    best, waited = float("inf"), 0
    for epoch in range(args.epochs):
        if args.distributed:
            train_loader.sampler.set_epoch(epoch)
        train_one_epoch(model, train_loader, optimizer, device)
        val_loss = evaluate(model, val_loader, device)
        waited = 0 if val_loss < best else waited + 1
        best = min(best, val_loss)
        if utils.is_main_process() and not waited:
            state = {"model": bare.state_dict(), "optimizer": optimizer.state_dict()}
            utils.save_checkpoint(state, args.output)
        if waited >= args.patience:
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--patience", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--output", default=".")
    parser.add_argument("--resume")
    main(parser.parse_args())
""",
}

LEGACY = {
    "main.py": _IMPORTS
    + _NET
    + _DATA
    + """

def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=int(os.getenv("LOCAL_RANK", -1)))
    parser.add_argument("--init")
    return parser.parse_args()


def train(args, dataset, model):
    if args.local_rank == -1:
        sampler = torch.utils.data.RandomSampler(dataset)
    else:
        sampler = DistributedSampler(dataset)
    batches = DataLoader(dataset, sampler=sampler, batch_size=8)
    optimizer = torch.optim.Adam(model.parameters())
    if args.local_rank != -1:
        model = DDP(model, device_ids=[args.local_rank], output_device=args.local_rank)
    steps, epoch = 0, 0
    while steps < 6:
        if args.local_rank != -1:
            sampler.set_epoch(epoch)
        epoch += 1
        for batch in batches:
            x, y = (t.cuda() for t in batch)
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            model.zero_grad()
            steps += 1
            if args.local_rank in [-1, 0] and steps % 2 == 0:
                to_save = model.module if hasattr(model, "module") else model
                torch.save(to_save.state_dict(), "step-%d.bin" % steps)


def main():
    args = parse_args()
    if args.local_rank != -1:
        torch.cuda.set_device(args.local_rank)
        dist.init_process_group(backend="nccl")
    if args.local_rank not in [-1, 0]:
        dist.barrier()
    dataset = Points(32)
    if args.local_rank == 0:
        dist.barrier()
    model = Net()
    if args.init:
        model.load_state_dict(torch.load(args.init, map_location="cpu"))
    model.cuda()
    train(args, dataset, model)


if __name__ == "__main__":
    main()
"""
}

SOLVER = {
    "main.py": _IMPORTS
    + _NET
    + _DATA
    + """

class Solver:
    def __init__(self, config):
        self.config = config
        dist.init_process_group("nccl")
        self.rank = dist.get_rank()
        self.local_rank = self.rank % torch.cuda.device_count()
        self.is_master = self.rank == 0
        self.device = torch.device(f"cuda:{self.local_rank}")
        torch.cuda.set_device(self.device)
        self.build_data()
        self.build_model()

    def build_data(self):
        self.sampler = DistributedSampler(Points(32), shuffle=True)
        self.batches = DataLoader(Points(32), self.config["batch"], sampler=self.sampler)

    def build_model(self):
        self.net = Net().to(self.device)
        self.ddp = DDP(self.net, device_ids=[self.local_rank])
        self.criterion = nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)

    def checkpoint(self):
        if not self.is_master:
            return
        with open("net.pt", "wb") as file:
            torch.save(self.net.state_dict(), file)

    def train(self):
        scaler = torch.amp.GradScaler(enabled=False)
        for epoch in range(1, self.config["epochs"] + 1):
            self.sampler.set_epoch(epoch)
            for x, y in self.batches:
                with torch.autocast("cuda", enabled=False):
                    loss = self.criterion(self.ddp(x.to(self.device)), y.to(self.device))
                self.optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(self.optimizer)
                scaler.update()
            self.checkpoint()
        dist.barrier()
        self.net.load_state_dict(torch.load("net.pt", map_location=self.device))


if __name__ == "__main__":
    Solver({"batch": 8, "epochs": 3}).train()
"""
}


def changed(program, *pairs):
    """A program in which each old text, given before its new one, is replaced."""
    files = dict(program)
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        (name,) = (name for name, text in files.items() if old in text)
        files[name] = files[name].replace(old, new)
    return files
