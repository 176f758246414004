import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
inputs = torch.randn(320, 64)
model = torch.nn.Linear(64, 64)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(inputs), 8)
)
for (batch,) in loader:
    loss = torch.nn.functional.mse_loss(model(batch), 2 * batch)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
accelerator.print(f"result: {accelerator.gather(loss).mean().item():.5f}")
accelerator.end_training()
