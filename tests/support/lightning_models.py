"""In a file of its own, since importing Lightning takes seconds."""

import torch
from lightning import LightningModule
from torchmetrics import MeanMetric


class Regressor(LightningModule):
    """Keeps its hyperparameters, and logs a metric."""

    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.mean = torch.nn.Linear(width, 1), MeanMetric()

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        self.mean(loss := self(batch).square().mean())
        self.log("mean", self.mean)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
