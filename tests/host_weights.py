"""Runs an unmodified module with its weights in pinned host memory."""

import torch


class HostWeights(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.data = parameter.data.pin_memory()

    def forward(self, ids):
        tensors = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        uploaded = {name: tensor.to("cuda", non_blocking=True) for name, tensor in tensors.items()}
        ids = ids.to("cuda", non_blocking=True)
        return torch.func.functional_call(self.model, uploaded, (ids,), {"use_cache": False}).logits
