"""The small job that the examples of the DistributedDataParallel rules are made from."""

_START = """\
torch.distributed.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
"""
SELECT = "torch.cuda.set_device(rank)\n"
WRAP = "model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).cuda(), device_ids=[rank])\n"


def example(*parts: str, ahead: str = "") -> str:
    return f"import os\n\n{ahead}{_START}{''.join(parts)}"
