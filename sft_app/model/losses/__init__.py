"""The loss of each target token. `loss._target_` names `cross_entropy`, `dft`, or a function like them."""

from sft_app.model.losses.per_token import TokenLoss, build_token_loss, cross_entropy, dft

__all__ = ["TokenLoss", "build_token_loss", "cross_entropy", "dft"]
