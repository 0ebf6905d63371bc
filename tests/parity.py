"""Puts the ranks' pieces of a Megatron model together, and compares them with a dense one."""

import torch

from nemo_distloss.megatron.weights import pieces
from tests.dense import leaf


def copies(models):
    return [piece._replace(data=piece.data.detach().clone()) for model in models for piece in pieces(model)]


def gradients(models):
    """The pieces of what DDP has accumulated."""
    parameters = {parameter: parameter.data for model in models for parameter in model.parameters()}
    for parameter in parameters:
        parameter.data = parameter.main_grad if parameter.requires_grad else torch.zeros_like(parameter)
    result = copies(models)
    for parameter, data in parameters.items():
        parameter.data = data
    return result


def whole(results, field):
    """Put every rank's pieces together, with layers and experts stacked. Copies of a piece must agree."""
    found, tensors = [piece for result in results for piece in getattr(result, field)], {}
    for key in {piece.key for piece in found}:
        ours = [piece for piece in found if piece.key == key]
        stack = [1 + max(index) for index in zip(*(piece.place for piece in ours), strict=True)]
        tensors[key] = torch.full((*stack, *ours[0].shape), torch.nan, dtype=torch.float64)
        for piece in ours:
            target = tensors[key][piece.place][piece.region]
            if not target.isnan().any():
                torch.testing.assert_close(
                    piece.data.double(), target, rtol=1e-4, atol=1e-6, msg=f"copies of {key} differ"
                )
            target.copy_(piece.data)
    return tensors


def errors(results, dense_loss, trained=lambda key: True):
    """The relative errors of the step's loss and of its whole gradient, given the dense loss of the weights."""
    weights = {key: leaf(value) for key, value in whole(results, "weights").items()}
    loss, grads, keys = dense_loss(weights), whole(results, "grads"), list(filter(trained, weights))
    expected = torch.autograd.grad(loss, [weights[key] for key in keys], materialize_grads=True)
    expected, actual = torch.cat([g.flatten() for g in expected]), torch.cat([grads[key].flatten() for key in keys])
    return abs(results[0].loss / loss.item() - 1), ((actual - expected).norm() / expected.norm()).item()


def assert_exact(results, dense_loss, tolerance=1e-5, **options):
    loss_error, gradient_error = errors(results, dense_loss, **options)
    assert loss_error <= tolerance
    assert gradient_error <= tolerance


def layout_id(layout):
    return " ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in layout.items())
