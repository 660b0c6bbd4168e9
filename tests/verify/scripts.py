"""A training script with gaps to fill, and patches made by replacing text in it."""

import fnmatch
import os
from pathlib import Path

SCRIPT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        {setup}

    def forward(self, x):
        h = self.fc(x) + torch.ones(4)
        {result}

model = nn.DataParallel(Net()).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range({steps}):
    optimizer.zero_grad()
    out = model(torch.randn({rows}, 4).cuda())
    ({loss}).backward()
    optimizer.step()
{ending}
"""
REPAIR = {"torch.ones(4)": "torch.ones(4, device=x.device)"}


def patch_with(replacements):
    seen = set()

    def patch(loaded):
        own = {path for path in loaded if path.startswith(os.getcwd())} - seen
        seen.update(own)
        patched = {}
        for path in own:
            text = original = Path(path).read_text()
            for old, new in replacements.items():
                text = text.replace(old, new)
            if text != original:
                patched[path] = text.encode()
        return patched

    return patch


def training_script(
    code=SCRIPT, setup="", result="h", ending="", loss="out.pow(2).mean()", rows=8, steps=3
):
    result = result if "return" in result else f"return {result}"
    return code.format(setup=setup, result=result, ending=ending, loss=loss, rows=rows, steps=steps)


def scratch_files(temporary, pattern):
    """The names that a running script has made, as seen in dpfix's temporary folder."""
    made = (name for _, folders, files in os.walk(temporary) for name in folders + files)
    return fnmatch.filter(made, pattern)
