"""A subclass with its own optimizer, scheduler and metric. The same command resumes a stopped run.

python examples/subclass.py data.path=my.jsonl run_dir=runs/subclass
"""

import math
import sys

import torch

import sft_app


class OneCycleModule(sft_app.SftModule):
    def configure_optimizers(self):
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = torch.optim.RAdam(trained)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-4, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)  # takes the optimizer step
        self.log("train/perplexity", math.exp(outputs["loss"]))
        return outputs


if __name__ == "__main__":
    config = sft_app.load_config(sys.argv[1:])
    sft_app.make_trainer(config).fit(OneCycleModule(config), datamodule=sft_app.SftDataModule(config))
