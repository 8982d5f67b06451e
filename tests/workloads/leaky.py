"""Real PyTorch, which keeps one small tensor a step, and at last asks for far too much."""

import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
optimizer = torch.optim.AdamW(model.parameters())
outputs = []


def step():
    output = model(torch.randn(64, 64))
    outputs.append(output.detach().clone())  # The line that leaks.
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


step()
print(flush=True)
input()
optimizer.step()
torch.cuda.nvtx.range_push("thirty steps")
for _ in range(30):
    step()
torch.cuda.nvtx.range_pop()
try:
    torch.empty(1 << 50, dtype=torch.uint8)
except RuntimeError as error:
    print(repr(error), flush=True)
input()
