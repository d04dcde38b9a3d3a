"""The Muon optimiser in single precision.

`torch.optim.Muon` works in bfloat16, which takes a third of each step on a CPU that lacks it.
"""

import torch

MOMENTUM = 0.92
ITERATION_COUNT = 5
COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the Newton-Schulz quintic (Jordan et al., 2024)
UPDATE_RMS = 0.2  # that of Adam, so that both take one learning rate


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal."""

    def __init__(self, matrices: list[torch.nn.Parameter], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = orthogonalise_matrix(matrix.grad.lerp(momentum, MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * UPDATE_RMS * max(matrix.shape) ** 0.5)


def orthogonalise_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Bring every singular value near to 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(ITERATION_COUNT):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
