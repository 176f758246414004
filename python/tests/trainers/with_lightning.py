import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Doubler(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def prepare_data(self):
        """Lightning makes a Gloo group to wait for this."""

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), 2 * batch[0])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, enable_progress_bar=False
)
trainer.fit(Doubler(), DataLoader(TensorDataset(torch.randn(320, 64)), 8))
trainer.print(f"result: {trainer.callback_metrics['loss'].item():.5f}")
