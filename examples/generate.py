"""Generate text from an exported checkpoint, with torch alone.

python examples/generate.py runs/gpt.pt "The return statement"
"""

import sys

import torch
from gpt import GPT

path, prompt = sys.argv[1:]
model = GPT().eval()
model.load_state_dict(torch.load(path, weights_only=True, mmap=True)["model"])

torch.manual_seed(0)
tokens = list(prompt.encode("ascii"))
with torch.no_grad():
    for _ in range(240):
        logits = model(torch.tensor([tokens[-model.context :]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.5).softmax(0), 1)))
print(bytes(tokens).decode("ascii"))
print(f"(shardkeep was imported: {'shardkeep' in sys.modules})")
