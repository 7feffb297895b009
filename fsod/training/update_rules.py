"""Muon, AdamW and SGD for one tensor each. The classes in `torch.optim` import a compiler, which takes a second."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # from Jordan et al. 2024
_WHITENING_DAMPING = 0.1  # relative to the mean variance
_COVARIANCE_ROWS = 2000


class Muon:
    """Muon (Jordan et al. 2024) for an (out, in, k, k) weight, with optional ZCA whitening of the layer's input.

    The gradient is dominated by the input directions of highest variance. Whitening, followed by approximate
    orthogonalization, equalizes the directions. `lr` is the update's norm relative to the initial weight's norm.
    """

    def __init__(self, weight: Tensor, momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        self._weight, self._momentum, self._weight_decay, self._dtype = weight, momentum, weight_decay, dtype
        # Fusion leaves filters at very different scales, so each is updated in proportion to its norm.
        filter_norms = weight.detach().flatten(1).norm(dim=1, keepdim=True)
        self._weight_norm, self._filter_scales = _compute_norm(filter_norms), filter_norms * filter_norms.T
        self._momentum_buffer = torch.zeros_like(weight)
        self._whitening: Tensor | None = None

    @torch.no_grad()
    def fit_whitening(self, inputs: Tensor) -> None:
        """Compute the whitening matrix from an (N, in, H, W) input of the layer."""
        with torch.autocast(inputs.device.type, enabled=False):
            rows = inputs.permute(0, 2, 3, 1).flatten(0, 2)
            rows = rows[:: max(len(rows) // _COVARIANCE_ROWS, 1)].float()
            covariance = (rows.T @ rows).nan_to_num(0, 0, 0)  # the loss check reports NaN more clearly than eigh
            eigenvalues, eigenvectors = torch.linalg.eigh(covariance / (covariance.diagonal().mean() + 1e-20))
            inverse_root = eigenvectors * (eigenvalues + _WHITENING_DAMPING).rsqrt() @ eigenvectors.T
            self._whitening = inverse_root.to(self._dtype)

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float) -> None:
        """Update the weight in place."""
        direction = self._momentum_buffer.lerp_(gradient, 1 - self._momentum).permute(0, 2, 3, 1).to(self._dtype)
        whitened = self._apply_whitening(direction).flatten(1)
        orthogonalized = self._compute_orthogonalizer(whitened) @ whitened
        update = self._apply_whitening(orthogonalized.view(direction.shape)).float()
        if self._weight_decay:
            self._weight.mul_(1 - lr * self._weight_decay)
        self._weight.sub_(update.permute(0, 3, 1, 2), alpha=lr * self._weight_norm / (_compute_norm(update) + 1e-20))

    def _apply_whitening(self, update: Tensor) -> Tensor:
        return update if self._whitening is None else update @ self._whitening

    def _compute_orthogonalizer(self, update: Tensor) -> Tensor:
        """Return the (out, out) matrix of one Newton-Schulz iteration. After whitening, more do not help."""
        linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
        gram = (update @ update.T) * self._filter_scales
        gram = (gram / (gram.trace() + 1e-30)).to(self._dtype)
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        polynomial.diagonal().add_(linear)
        return (polynomial * self._filter_scales).to(self._dtype)


class AdamW:
    """PyTorch's fused AdamW."""

    def __init__(self, weight: Tensor, betas: tuple[float, float], weight_decay: float) -> None:
        self._weight, self._betas, self._weight_decay = weight, betas, weight_decay
        self._exp_avg, self._exp_avg_sq = torch.zeros_like(weight), torch.zeros_like(weight)
        self._step_count = torch.zeros((), device=weight.device)

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float) -> None:
        """Update the weight in place."""
        beta1, beta2 = self._betas
        adamw(
            [self._weight], [gradient], [self._exp_avg], [self._exp_avg_sq], [], [self._step_count], fused=True,
            amsgrad=False, beta1=beta1, beta2=beta2, lr=lr, weight_decay=self._weight_decay, eps=1e-8, maximize=False,
        )  # fmt: skip


class NesterovSgd:
    """SGD with Nesterov momentum and L2 weight decay."""

    def __init__(self, weight: Tensor, momentum: float, weight_decay: float) -> None:
        self._weight, self.momentum, self._weight_decay = weight, momentum, weight_decay
        self._momentum_buffer = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float) -> None:
        """Update the weight in place."""
        gradient = gradient.add(self._weight, alpha=self._weight_decay)
        self._momentum_buffer.mul_(self.momentum).add_(gradient)
        self._weight.sub_(gradient.add_(self._momentum_buffer, alpha=self.momentum), alpha=lr)


def _compute_norm(tensor: Tensor) -> float:
    flat = tensor.flatten()
    return float(flat @ flat) ** 0.5  # several times faster than Tensor.norm
