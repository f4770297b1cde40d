import pytest
import torch

from cfpp.runtime.isolation import isolated


@pytest.fixture(autouse=True)
def as_in_the_product():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these arrays are too small to gain from more
    with isolated():
        yield
    torch.set_num_threads(threads)
