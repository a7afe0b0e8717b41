import numpy as np
import pytest

import hcnb
from hcnb._nets import gibbs
from tests.nets.models import points, relu_network


def test_sampled_errors_estimate_the_mean_of_the_plain_matrix():
    data = points(40)
    posterior = hcnb.fit_posterior(relu_network(1), data, sigma=0.3)
    plain = np.asarray(hcnb.loss_matrix(posterior, data, 100, seed=2, method="plain")).mean(axis=0)
    sampled = np.array(gibbs.sampled_errors(posterior, data, 100, 2000, seed=2)) / 2000
    assert plain.std() > 0.04 and np.abs(sampled - plain).max() < 0.04


def test_the_variances_are_those_of_the_posterior():
    model = relu_network(1)
    count = len(gibbs.weight_vector(model))
    found = gibbs.variances(hcnb.fit_posterior(model, points(40), sigma=0.01))
    assert found == pytest.approx({"sum": count * 1e-4, "sum_of_logs": count * np.log(1e-4)})
