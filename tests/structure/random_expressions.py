"""Random torch expressions of a table, whose true dependence is found by changing each cell."""

import numpy as np
import torch
import torch.nn.functional as F

ROWS, WIDTH = 37, 3  # cfpp reads a small table at 37 rows, and every value here is (rows, 3)


def _written(a, b):
    out = torch.zeros_like(a)
    out[:, 0], out[:, 1:] = b[:, 2], a[:, :2]
    return out


def _through_a_view(a, b):
    out = a.clone()
    column = out[:, 1]
    out.mul_(2)
    column += b[:, 0]
    return out


def _by_mask(a, b):
    out = a.clone()
    out[b > 0.3] = 0.0
    return out


def _selected(a, b):
    out, chosen = a.clone(), b[:, 0] > 0
    out[chosen] = b[chosen].exp()
    return out


def _at_own_cell(a, b):
    out = a.clone()
    out[torch.arange(len(a)), _class(b)] = b[:, 0]
    return out


def _lagged_in_place(a, b):
    out = a.clone()
    out[1:] += b[:-1]
    return out


def _class(b):
    return b.argmax(1)


def _weights():
    return torch.linspace(-1, 2, 9).reshape(3, 3) + torch.eye(3)


def _matrices(a):
    a = a.nan_to_num().tanh()
    return a[:, :, None] * a[:, None, :] + torch.eye(3)


# Each step makes a (rows, 3) tensor of two. One in MIXING must mix the rows on its first line.
ROW_WISE = {
    "add": lambda a, b: a + b,
    "where": lambda a, b: torch.where(a > b, a.sin(), b),
    "softplus": lambda a, b: F.softplus(a) * torch.sigmoid(b),
    "flip": lambda a, b: a.flip(1),
    "roll": lambda a, b: a.roll(1, 1),
    "one column": lambda a, b: a[:, 1:2].expand(-1, 3),
    "stack": lambda a, b: torch.stack([a[:, 0], b[:, 1], a[:, 0] * 0.5], -1),
    "cat": lambda a, b: torch.cat([a, b], 1)[:, 2:5],
    "unbind": lambda a, b: torch.stack(a.unbind(1)[::-1], 1),
    "split": lambda a, b: torch.cat([a.split([1, 2], 1)[1], b.chunk(3, 1)[0]], 1),
    "flatten": lambda a, b: (a.flatten() * b.T.T.reshape(-1)).view(-1, 3),
    "transpose": lambda a, b: (a.T + b.permute(1, 0).sum(0)).T,
    "pad": lambda a, b: F.pad(a, (1, 0), value=2.0)[:, :3],
    "repeat": lambda a, b: a[:, :1].repeat(1, 3),
    "sum": lambda a, b: a - b.mean(1, keepdim=True),
    "cumsum": lambda a, b: a.cumsum(-1),
    "softmax": lambda a, b: a.softmax(1) + b.logsumexp(1)[:, None],
    "sort": lambda a, b: a.sort(1).values,
    "linear": lambda a, b: F.linear(a, _weights(), torch.ones(3)),
    "matvec": lambda a, b: (a @ _weights()[0])[:, None] + b,
    "from the left": lambda a, b: (_weights() @ a.T).T,
    "einsum": lambda a, b: torch.einsum("ni,nj,jk->nk", a, b, _weights()),
    "identity": lambda a, b: torch.eye(len(a)) @ a,
    "diagonal": lambda a, b: (a @ b.T).diagonal()[:, None] + a,
    "layer norm": lambda a, b: F.layer_norm(a, (3,)),
    "convolution": lambda a, b: F.conv1d(a[:, None], torch.ones(1, 1, 3), padding=1)[:, 0],
    "cholesky": lambda a, b: torch.linalg.cholesky(_matrices(a)).sum(-1),
    "solve": lambda a, b: torch.linalg.solve_triangular(_weights().tril(), a.T, upper=False).T,
    "solve each": lambda a, b: torch.linalg.solve(_matrices(a), b),
    "solve right": lambda a, b: torch.linalg.solve(_weights(), a, left=False),
    "own rows": lambda a, b: a[torch.arange(len(a))],
    "own cell": lambda a, b: a[torch.arange(len(a)), _class(b)][:, None] + b,
    "columns": lambda a, b: a[:, torch.tensor([2, 2, 0])],
    "apart": lambda a, b: _matrices(a)[torch.arange(len(a)), :, _class(b)],
    "lookup": lambda a, b: _weights()[_class(a)],
    "embedding": lambda a, b: F.embedding(_class(a), _weights()),
    "gather": lambda a, b: a.gather(1, b.argsort(1)),
    "index_select": lambda a, b: _weights().index_select(0, _class(b)),
    "scatter": lambda a, b: a.scatter(1, _class(b)[:, None], 1.0),
    "one_hot": lambda a, b: F.one_hot(_class(a), 3) * b,
    "bucketize": lambda a, b: torch.bucketize(a.contiguous(), torch.tensor([-0.5, 0.5])).double(),
    "written": _written,
    "through a view": _through_a_view,
    "by mask": _by_mask,
    "at own cell": _at_own_cell,
}
MIXING = {
    "mean": lambda a, b: a - b.mean(0),
    "total": lambda a, b: a + b[:, 0].sum(),
    "threshold": lambda a, b: a + (b[:, 1].mean() > 3),
    "rare": lambda a, b: a + (b.max() > 30),
    "cumsum down": lambda a, b: a.cumsum(0),
    "softmax down": lambda a, b: a.softmax(0),
    "roll down": lambda a, b: a.roll(1, 0),
    "flip down": lambda a, b: a.flip(0),
    "first row": lambda a, b: a + b[0],
    "one pair": lambda a, b: torch.cat([a[:20], b[21:22], a[21:]]),
    "regrouped": lambda a, b: a.T.reshape(-1, 3),
    "gram": lambda a, b: a @ (b.T @ b) / 30,
    "neighbours": lambda a, b: torch.eye(len(a)).roll(1, 0) @ a,
    "sorted rows": lambda a, b: a[b[:, 0].argsort()],
    "group sums": lambda a, b: torch.zeros(3, 3).index_add(0, _class(b), a)[_class(b)],
    "scatter down": lambda a, b: torch.zeros_like(a).scatter_add(0, b.argsort(1), a),
    "solve down": lambda a, b: torch.linalg.solve(torch.eye(len(a)) + 0.1, a),
    "ranks": lambda a, b: a + torch.searchsorted(*[b[:, 0].contiguous()] * 2)[:, None],
    "batch norm": lambda a, b: F.batch_norm(a, None, None, training=True),
    "smoothed": lambda a, b: F.conv1d(a.T[:, None], torch.ones(1, 1, 3), padding=1)[:, 0].T,
    "lagged in place": _lagged_in_place,
}
WITHOUT_RULE = {
    "selected": _selected,
    "selected mean": lambda a, b: a + b[a[:, 0] > -9].mean(0),
    "distances": lambda a, b: a + torch.cdist(a, b).sum(1, keepdim=True),
    "fourier": lambda a, b: torch.fft.fft(a, dim=1).real,
    "numpy": lambda a, b: a + torch.from_numpy(np.tanh(b.numpy())),
    "python": lambda a, b: a + float(b[:, 0].mean() > 3),
}
STEPS = ROW_WISE | MIXING | WITHOUT_RULE


class RandomExpression:
    """A few steps on two matrices, of which one column is the result."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        kinds = [ROW_WISE] * rng.integers(1, 5) + [[], [MIXING], [WITHOUT_RULE]][seed % 3]
        names = [rng.choice(list(kinds[i])) for i in rng.permutation(len(kinds))]
        # Each step takes the last result, so that none is idle, and any earlier value.
        self.steps = [
            (name, rng.integers(i + 2), rng.random() < 0.5) for i, name in enumerate(names)
        ]
        self.names, self.column = set(names), rng.integers(WIDTH)

    def __call__(self, left, right):
        values = [left, right]
        for name, other, swapped in self.steps:
            pair = values[-1], values[other]
            values.append(STEPS[name](*(pair[::-1] if swapped else pair)))
        return values[-1][:, self.column]

    def true_dependence(self):
        """The columns that are seen to matter, from 0 to 5, and whether one row moves another."""
        table = torch.randn(ROWS, 2 * WIDTH, generator=torch.Generator().manual_seed(0)).double()
        base, columns, mixes = self(*table.split(WIDTH, 1)), set(), False
        for column in range(2 * WIDTH):
            for row in (0, 1, 21, ROWS - 1):
                for value in (-400.0, 0.7, 400.0):
                    changed = table.clone()
                    changed[row, column] = value
                    moved = ~self(*changed.split(WIDTH, 1)).isclose(base, 1e-6, 1e-6, True)
                    columns |= {column} if moved.any() else set()
                    mixes |= bool(moved.sum() > moved[row])
        return columns, mixes
