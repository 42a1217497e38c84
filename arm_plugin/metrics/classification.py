"""Per-image outcomes of a classifier. An image whose logits are not finite fails each."""

from torch import Tensor


def in_top_k(logits: Tensor, labels: Tensor, k: int) -> Tensor:
    best = logits.topk(min(k, logits.shape[1])).indices
    return (best == labels[:, None]).any(1) & logits.isfinite().all(1)


def same_class(logits: Tensor, shifted_logits: Tensor) -> Tensor:
    finite = logits.isfinite().all(1) & shifted_logits.isfinite().all(1)
    return (logits.argmax(1) == shifted_logits.argmax(1)) & finite
