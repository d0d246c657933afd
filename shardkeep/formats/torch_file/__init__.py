"""The files of `torch.save`: a reader that runs no code, and a streaming writer."""
