import numpy as np
import pytest

import jaxdrop as jd
from jaxdrop.data import load, load_digits
from tests.oracles import FASHION_MNIST


@pytest.fixture(scope="session")
def digits():
    data = load_digits()
    return np.asarray(jd.whiten(data.x, data.y).target)


@pytest.fixture(scope="session")
def fashion():
    if not FASHION_MNIST.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    data = load(FASHION_MNIST)
    return np.asarray(jd.whiten(data.x, data.y).target)
