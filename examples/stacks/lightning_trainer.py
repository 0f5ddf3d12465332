"""Lightning, which starts its second rank itself: python lightning_trainer.py fit"""

from collections.abc import Iterable

import lightning
import torch
from harness import STEPS, Model, loss_of, main, plant, sequences
from torch import Tensor
from torch.utils.data import DataLoader


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()
        plant(self.model.blocks["1"].mlp.up, lambda: self.global_step)

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = loss_of(self.model(tokens), tokens)
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("validation_loss", loss_of(self.model(tokens), tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def fit() -> Iterable[Tensor]:
    """Lightning runs the forward and backward passes in a closure, inside the optimizer's step."""
    learner = Learner()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(learner, DataLoader(sequences(16 * STEPS), 4, shuffle=True), DataLoader(sequences(8, seed=1), 4))
    return learner.parameters()


JOBS = (fit,)

if __name__ == "__main__":
    main(JOBS, __doc__)
