"""A traced graph gives the function's own results, also from several threads."""

from concurrent.futures import ThreadPoolExecutor

import torch

from cfpp.compiling.compiled import Compiled


def with_buffers(x):
    buffer = torch.zeros(2000)
    before = buffer.clone()
    buffer[1:] += x
    copy = x.clone().mul_(2)
    return (buffer + 0 + before).cumsum(0) * 1, (copy + x[None].sum(0)).reshape(1, -1)


def test_buffers_are_not_shared_between_calls_or_threads():
    graph = Compiled(with_buffers, [torch.ones(1)])
    inputs = [torch.tensor([float(i)]) for i in range(2000)]
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(lambda x: graph.runner()(x), inputs), strict=True):
            torch.testing.assert_close(found, with_buffers(x))
