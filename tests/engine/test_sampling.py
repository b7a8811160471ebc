import numpy as np
import pytest
import torch

from evaldetect.engine.sampling import choose


@pytest.mark.parametrize("size", [7, 256, 1000, 50_257])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_are_those_of_a_plain_argmax_and_a_plain_inverse_distribution(size, dtype):
    rng = np.random.default_rng(size)
    logits, draws = torch.as_tensor(3 * rng.normal(size=(40, size))).to(dtype), rng.random(40)
    values = logits.double().numpy()
    assert choose(logits, 0, draws).tolist() == values.argmax(1).tolist()
    weights = np.exp(values / 0.7)
    ends = weights.cumsum(1) / weights.sum(1, keepdims=True)
    rows, token = np.arange(40), choose(logits, 0.7, draws)
    starts = ends - weights / weights.sum(1, keepdims=True)
    assert ((starts[rows, token] - 1e-5 <= draws) & (draws <= ends[rows, token] + 1e-5)).all()


@pytest.mark.parametrize("draw", [0.0, 0.5, 1 - 1e-12])
def test_a_token_with_no_probability_is_never_drawn(draw):
    logits = torch.full((1, 900), -torch.inf)
    logits[0, [300, 301, 600]] = torch.tensor([0.0, 1.0, 0.5])
    assert choose(logits, 1.0, [draw])[0] in (300, 301, 600)
