"""A small GPT over bytes, and the text that it learns. Plain torch: no Shardkeep here."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    def __init__(self, vocabulary=128, context=32, width=96, heads=4, layers=2, dropout=0.05):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def text():
    """Python's own help topics, as ASCII codes."""
    words = " ".join(topics.values()).split()
    return torch.tensor(list(" ".join(words).encode("ascii", "ignore")))


def summed_loss(model, passages):
    """The sum, over the passages, of each one's mean loss on its next tokens."""
    logits = model(passages[:, :-1]).flatten(0, 1)
    total = F.cross_entropy(logits, passages[:, 1:].flatten(), reduction="sum")
    return total / (passages.shape[1] - 1)


def loss_on_a_batch(model, data, size=16, context=32):
    starts = torch.randint(len(data) - context, (size, 1))
    return summed_loss(model, data[starts + torch.arange(context + 1)]) / size
