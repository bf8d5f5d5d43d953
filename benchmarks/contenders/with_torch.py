"""PyTorch: its fused layers where it has them, and otherwise an eager loop."""

from types import SimpleNamespace

import torch
from equations import CELLS, RATE, Trial, language_data, learning, regression_data, summary
from torch.nn import functional

xp = SimpleNamespace(
    sigmoid=torch.sigmoid,
    tanh=torch.tanh,
    sqrt=torch.sqrt,
    split=lambda z, parts: z.chunk(parts, -1),
    row_mean=lambda z: z.mean(-1, keepdim=True),
)


def torch_layer(row):
    layer = getattr(torch.nn, row.cell.upper())(row.inputs, row.hidden)
    layer.load_state_dict({key: torch.tensor(a) for key, a in row.torch_state().items()})
    return layer


def _training(outputs, parameters):
    def run():
        loss = (outputs() ** 2).mean()
        loss.backward()
        return loss

    def between():
        for p in parameters:
            p.data, p.grad = p.data.clone(), None

    return Trial(run, lambda loss: summary(loss.item(), *(p.grad for p in parameters)), between)


def layer(row):
    model, x = torch_layer(row), torch.tensor(row.data()[1])
    return _training(lambda: model(x)[0], list(model.parameters()))


def own_cell(row, in_step=False):
    weights, x = row.data()
    w = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    step, start, xs = CELLS[row.cell].step, [*map(torch.tensor, row.zeros())], torch.tensor(x)

    def outputs():
        state, ys = start, []
        for x in xs if in_step else xs @ w["Wx"] + w["b"]:
            state = step(xp, w, state, x @ w["Wx"] + w["b"] if in_step else x)
            ys.append(state[0])
        return torch.stack(ys)

    return _training(outputs, list(w.values()))


def loop(row):
    """The very ops of minigrad's hand-written loop."""
    return own_cell(row, in_step=True)


def inference(row):
    model, x = torch_layer(row).eval(), torch.tensor(row.data()[1])
    run = torch.inference_mode()(lambda: model(x)[0])
    return Trial(run, lambda y: summary((y**2).mean()))


def _updating(loss_of, optimizer_class, lstm, others):
    lstm.bias_hh_l0.requires_grad = False  # the others have one bias for each gate
    parameters = [p for p in [*lstm.parameters(), *others] if p.requires_grad]
    optimizer = optimizer_class(parameters, RATE, fused=True)

    def run():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    return learning(run)


def update(row, decorate=lambda function: function):
    weights, y = regression_data(row)
    lstm, x, y = torch_layer(row), torch.tensor(row.data()[1]), torch.tensor(y)
    head = [torch.tensor(array, requires_grad=True) for array in weights]

    @decorate
    def loss():
        return functional.mse_loss(functional.linear(lstm(x)[0], *head), y)

    return _updating(loss, torch.optim.Adam, lstm, head)


def bfloat16(row):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        raise RuntimeError("its LSTM does not run in bfloat16 on this processor")
    return update(row, torch.autocast("cpu", torch.bfloat16))


def language(row):
    inner, weights, tokens = language_data(row)
    lstm, tokens = torch_layer(inner), torch.tensor(tokens)
    table, *head = (torch.tensor(array, requires_grad=True) for array in weights)

    def loss():
        y, _ = lstm(functional.embedding(tokens[:-1], table))
        logits = functional.linear(y.flatten(0, 1), *head)
        return functional.cross_entropy(logits, tokens[1:].flatten())

    return _updating(loss, torch.optim.AdamW, lstm, [table, *head])
