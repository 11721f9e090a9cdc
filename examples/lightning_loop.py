"""A plain Lightning program, which does not import torch-memkit. docs/recipes.md gives it a budget."""

import lightning
import torch


class Encoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            *(torch.nn.TransformerEncoderLayer(256, 4, batch_first=True) for _ in range(8))
        )

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
trainer = lightning.Trainer(max_steps=3, devices=1, gradient_clip_val=1, logger=False, enable_checkpointing=False)
trainer.fit(Encoder(), torch.utils.data.DataLoader(torch.randn(24, 64, 256), batch_size=8))
