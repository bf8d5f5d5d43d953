"""With the same weights, layers and optimizers give PyTorch's numbers."""

import copy
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import models

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = [
    ("LSTM", {}),
    ("LSTM", {"proj_size": 2}),
    ("GRU", {}),
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
]
LENGTHS = [2, 5, 1]


def close(ours, theirs):
    ours = ours.numpy() if isinstance(ours, mg.Tensor) else ours
    assert ours.shape == theirs.shape
    assert_allclose(ours, theirs.detach().numpy(), rtol=1e-9, atol=1e-11)


def parts(state):
    return state if isinstance(state, tuple) else (state,)


def run_packed(layer, x, state):
    utils = torch.nn.utils.rnn
    packed = utils.pack_padded_sequence(x, LENGTHS, layer.batch_first, enforce_sorted=False)
    y, state = layer(packed, state)
    return utils.pad_packed_sequence(y, layer.batch_first)[0], state


def compare(kind, options, form):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(4, 4, **options).double()
    ours = getattr(models, kind)(4, 4, **options, dtype=np.float64)
    ours.load_torch_state(theirs.state_dict())

    batched = (3, 5, 4) if options["batch_first"] else (5, 3, 4)
    x = torch.randn((5, 4) if form == "unbatched" else batched, dtype=torch.float64)
    given = [x, *(torch.randn_like(part) for part in parts(theirs(x)[1]))]
    their_inputs = [array.requires_grad_() for array in given]
    our_inputs = [mg.tensor(array.detach().numpy(), requires_grad=True) for array in given]

    def arguments(x, *state):
        return x, state if len(state) > 1 else state[0]

    if form == "ragged":
        y, state = ours(*arguments(*our_inputs), lengths=LENGTHS)
        their_y, their_state = run_packed(theirs, *arguments(*their_inputs))
    else:
        y, state = ours(*arguments(*our_inputs))
        their_y, their_state = theirs(*arguments(*their_inputs))
    loss = their_loss = 0
    for mine, its in zip((y, *parts(state)), (their_y, *parts(their_state)), strict=True):
        close(mine, its)
        weights = torch.randn_like(its)
        loss, their_loss = loss + (mine * weights.numpy()).sum(), their_loss + (its * weights).sum()
    loss.backward()
    their_loss.backward()

    for mine, its in zip(our_inputs, their_inputs):
        close(mine.grad, its.grad)
    gradients = copy.deepcopy(ours)
    gradients.load_state_dict({path: p.grad for path, p in ours.named_parameters()})
    arrays = gradients.torch_state()
    for key, parameter in theirs.named_parameters():
        if not key.startswith("bias_hh"):
            close(arrays[key], parameter.grad)
        elif kind == "GRU":  # only b_nh is a parameter of its own here
            close(arrays[key][8:], parameter.grad[8:])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("kind", "extra"), KINDS)
def test_outputs_states_and_gradients_over_the_grid_of_options(kind, extra, bias):
    grid = [1, 2], [False, True], [False, True], ["batched", "unbatched", "ragged"]
    for num_layers, bidirectional, batch_first, form in itertools.product(*grid):
        layout = {"bidirectional": bidirectional, "batch_first": batch_first}
        compare(kind, {"num_layers": num_layers, "bias": bias, **layout, **extra}, form)


@pytest.mark.parametrize(("kind", "extra"), KINDS)
def test_weights_go_back_to_pytorch(kind, extra):
    ours = getattr(models, kind)(4, 4, **extra, dtype=np.float64)
    theirs = getattr(torch.nn, kind)(4, 4, **extra).double()
    theirs.load_state_dict({key: torch.from_numpy(a) for key, a in ours.torch_state().items()})
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    close(ours(x.numpy())[0], theirs(x)[0])


@pytest.mark.parametrize(
    ("kind", "sizes"), [("Linear", (4, 3)), ("LayerNorm", (4,)), ("Embedding", (6, 4))]
)
def test_the_other_layers_take_pytorchs_state_dict(kind, sizes):
    theirs = getattr(torch.nn, kind)(*sizes).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(models, kind)(*sizes, dtype=np.float64)
    ours.load_state_dict(theirs.state_dict())
    x = torch.tensor([[5, 0, 5]]) if kind == "Embedding" else torch.randn(2, 3, 4).double()
    close(ours(x.numpy()), theirs(x))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1, "lr": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.5, "lr": 0.1}),
        ("RMSprop", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "alpha": 0.9}),
    ],
)
def test_optimizers(kind, options):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=shape) for shape in [(3, 2), ()]]
    ours = [mg.tensor(start, requires_grad=True) for start in starts]
    theirs = [torch.tensor(start, requires_grad=True) for start in starts]
    optimizers = [getattr(mg.optim, kind)(ours, **options)]
    optimizers.append(getattr(torch.optim, kind)(theirs, **options))
    for step in range(8):
        for mine, its in list(zip(ours, theirs))[: 1 + step % 2]:  # one often has no gradient
            mine.grad = rng.normal(size=mine.shape)
            its.grad = torch.tensor(mine.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for mine, its in zip(ours, theirs):
        close(mine, its)


def test_clipping():
    ours, theirs = mg.tensor(np.zeros(9), True), torch.zeros(9, dtype=torch.float64)
    theirs.grad = torch.arange(-4.0, 5.0).double()
    ours.grad = theirs.grad.numpy().copy()
    mg.optim.clip_grad_value([ours], 3)
    torch.nn.utils.clip_grad_value_([theirs], 3)
    close(ours.grad, theirs.grad)
    norm = torch.nn.utils.clip_grad_norm_([theirs], 2).item()
    assert mg.optim.clip_grad_norm([ours], 2) == pytest.approx(norm)
    assert_allclose(ours.grad, theirs.grad.numpy(), rtol=1e-6)  # PyTorch adds 1e-6 to the norm


def test_a_whole_model_moves_in_one_call():
    def tagger(nn):
        model = nn.Module()
        model.embedding, model.rnn, model.fc = nn.Embedding(9, 3), nn.GRU(3, 4, 2), nn.Linear(4, 2)
        return model

    def run(model):
        return model.fc(model.rnn(model.embedding(tokens))[0]).tolist()

    ours, theirs, back = tagger(models), tagger(torch.nn), tagger(torch.nn)
    with pytest.raises(ValueError, match="load_torch_state"):
        ours.load_state_dict(theirs.state_dict())
    ours.load_torch_state(theirs.state_dict())
    back.load_state_dict({key: torch.from_numpy(a) for key, a in ours.torch_state().items()})
    tokens = torch.tensor([[1, 8], [3, 0]])
    expected, returned = run(theirs), run(back)
    tokens = tokens.numpy()
    assert_allclose(run(ours), expected, atol=1e-6)
    assert_allclose(returned, expected, atol=1e-6)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["RNNCell", "LSTMCell", "GRUCell"])
def test_a_cell_moves_alone_and_inside_a_model(kind, bias):
    def whole(nn, **options):
        model = nn.Module()
        model.cell, model.rnn = getattr(nn, kind)(3, 4, bias, **options), nn.GRU(3, 2, **options)
        return model

    def two_steps(cell):
        state = cell(x, cell(x))
        return state[1] if kind == "LSTMCell" else state

    x = torch.linspace(-1, 1, 6).double().reshape(2, 3)
    ours, theirs, back = whole(models, dtype=float), whole(torch.nn), whole(torch.nn)
    alone = whole(models, dtype=float).cell
    with pytest.raises(ValueError, match="load_torch_state"):
        alone.load_state_dict(theirs.cell.state_dict())
    alone.load_torch_state(theirs.cell.double().state_dict())
    ours.load_torch_state(theirs.state_dict())
    assert list(alone.torch_state()) == list(theirs.cell.state_dict())
    back.double().load_state_dict({k: torch.from_numpy(a) for k, a in ours.torch_state().items()})
    expected, returned = two_steps(theirs.cell), two_steps(back.cell)
    x = x.numpy()
    for cell in alone, ours.cell:
        close(two_steps(cell), expected)
        close(two_steps(cell), returned)


def test_cells_of_your_own_keep_their_own_keys():
    class Peephole(models.LSTMCell):
        def __init__(self):
            super().__init__(3, 4)
            self.peep = models.uniform(4, 4)

    class Outer(models.Cell):
        def __init__(self):
            self.inner, self.gain = Peephole(), models.uniform(4, 4)

    first, second = Outer(), Outer()
    inner = [f"inner.{key}" for key in torch.nn.LSTMCell(3, 4).state_dict()]
    assert list(first.torch_state()) == ["gain", *inner, "inner.peep"]
    second.load_torch_state(first.torch_state())
    np.testing.assert_equal(second.state_dict(), first.state_dict())


def test_bfloat16_is_widened_and_narrower_floats_are_refused(tmp_path):
    from safetensors.torch import save_file

    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).reshape(256, 256)
    arrays = {"every": every, "one": every[5, 5].clone(), "none": every[:0].clone()}
    save_file(arrays, tmp_path / "file")
    for key, array in mg.load(tmp_path / "file").items():
        np.testing.assert_array_equal(array, arrays[key].float().numpy(), strict=True)
    ours, theirs = models.Linear(2, 3), torch.nn.Linear(2, 3).bfloat16()
    ours.load_torch_state(theirs.state_dict())
    close(ours.weight, theirs.weight.float())
    save_file({"w": torch.ones(2).to(torch.float8_e4m3fn)}, tmp_path / "file")
    with pytest.raises(ValueError, match=r"w in .*file has the dtype F8_E4M3.*float32"):
        mg.load(tmp_path / "file")
