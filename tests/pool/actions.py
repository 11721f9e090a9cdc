"""What real programs do to a model, its optimizer and their tensors. Each action returns what the program then sees."""

import concurrent.futures
import copy
import io
import pickle

import numpy
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 64
OPTIMIZERS = [
    lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
    lambda weights: torch.optim.AdamW(weights, 0.01, foreach=True),
    lambda weights: torch.optim.RMSprop(weights, 0.001, momentum=0.5, foreach=False),
    lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.5),
]


class Network(nn.Module):
    def __init__(self, choices):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(choices.randint(3, 6)))
        self.checkpoints_itself, self.has_skips = choices.random() < 0.2, choices.random() < 0.4
        if choices.random() < 0.2:
            self.layers[-1].weight = self.layers[0].weight

    def forward(self, x, noise=0.0):
        skips = []
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints_itself else layer(x)
            x = nn.functional.dropout(x.tanh(), noise)
            skips += [x] * self.has_skips
        return sum(skips, x)

    def embed(self, x):
        """A method that begins no pass."""
        for layer in self.layers:
            x = nn.functional.linear(x, layer.weight, layer.bias).sin()
        return x


class Job:
    """A model, its optimizer, and all that the program keeps of them."""

    def __init__(self, model, choices, device):
        self.model, self.choices, self.device = model, choices, device
        self.make_optimizer = choices.choice(OPTIMIZERS)
        self.optimizer = self.make_optimizer(model.parameters())
        self.kept, self.array, self.other = [], None, self

    def batch(self):
        return torch.randn(self.choices.choice([8, 24, 48]), WIDTH).to(self.device)

    def loss(self):
        return self.model(self.batch(), self.choices.choice([0.0, 0.2])).square().mean()

    def weight(self):
        return self.choices.choice(self.model.layers).weight

    def state(self):
        """A weight, a gradient or a tensor of the optimizer's."""
        weight = self.weight()
        tensors = [weight, weight.grad, *self.optimizer.state.get(weight, {}).values()]
        return self.choices.choice([t for t in tensors if isinstance(t, torch.Tensor) and t.dim() == 2])

    def update(self, loss):
        loss.backward()
        if self.choices.random() < 0.3:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        if self.choices.random() < 0.8:
            self.optimizer.zero_grad(self.choices.random() < 0.6)
        return loss


def step(job):
    return job.update(job.loss())


def two_forward_passes(job):
    return job.update(job.loss() + job.loss())


def evaluation_between_the_passes(job):
    loss = job.loss()
    with torch.no_grad():
        other = job.loss()
    return job.update(loss), other


def weight_decay_in_the_loss(job):
    return job.update(job.loss() + 1e-3 * sum(weight.square().sum() for weight in job.model.parameters()))


def gradient_penalty(job):
    loss = job.loss()
    gradients = torch.autograd.grad(loss, job.model.layers[1].weight, create_graph=True)
    return job.update(loss + gradients[0].square().sum())


def backward_inside_a_hook(job):
    def second_pass(scale):
        with torch.enable_grad():
            (job.loss() * scale).backward()

    outer = torch.ones((), device=job.device, requires_grad=True)
    outer.register_hook(second_pass)
    return job.update(outer * 2)


def under_autocast(job):
    with torch.autocast(job.device, torch.bfloat16):
        loss = job.loss().float()
    return job.update(loss)


def another_method(job):
    return job.update(job.model.embed(job.batch()).mean())


def through_both_models(job):
    return job.update((job.other.model(job.model(job.batch())) * job.other.weight()[0]).mean())


def update_by_hand(job):
    job.loss().backward()
    assigns = job.choices.random() < 0.5
    for weight in job.model.parameters():
        if assigns:
            weight.data = weight.data - 0.1 * weight.grad
        else:
            weight.grad = weight.grad / 2
            weight.data.sub_(weight.grad)


def keep_outputs(job):
    with job.choices.choice([torch.no_grad, torch.inference_mode])():
        job.kept += [job.model(job.batch()) for _ in range(3)]


def keep_an_alias(job):
    tensor = job.state()
    job.kept.append(job.choices.choice([tensor.data, tensor.detach(), tensor.detach().t()[3:9], tensor.data[5]]))


def keep_state_dicts(job):
    job.kept += [*job.model.state_dict().values(), *job.optimizer.state_dict()["state"].get(0, {}).values()]


def write_through_an_alias(job):
    tensors = [tensor for tensor in job.kept if tensor.dim() and not tensor.is_inference()]
    if tensors:
        job.choices.choice(tensors).mul_(0.5)


def drop_what_is_kept(job):
    kept, job.kept = job.kept[::3], []
    return kept


def keep_an_array(job):
    tensor = job.state().detach()
    on_host = [torch.Tensor.numpy, numpy.from_dlpack] * tensor.is_cpu
    from_storage = lambda t: t.new_empty(0).set_(t.untyped_storage()).view(WIDTH, WIDTH)  # noqa: E731
    job.array = job.choices.choice([*on_host, lambda t: torch.from_dlpack(t.__dlpack__()), from_storage])(tensor)


def use_the_array(job):
    if job.array is None:
        return None
    job.array[2] *= 0.5
    seen = torch.as_tensor(job.array[1:3]).clone()
    job.array = job.choices.choice([job.array, None])
    return seen


def log_through_arrays(job):
    return [abs(weight.detach().cpu().numpy()).max().item() for weight in job.model.parameters()]


def save_and_resume(job):
    checkpoint = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
    torch.save(checkpoint, file := io.BytesIO())
    job.kept += list(checkpoint["model"].values())[:: job.choices.choice([1, 99])]
    step(job)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    job.model.load_state_dict(loaded["model"])
    job.optimizer = job.make_optimizer(job.model.parameters())
    job.optimizer.load_state_dict(loaded["optimizer"])


def save_with_safetensors(job):
    return safetensors.torch.save({name: weight.detach() for name, weight in job.model.named_parameters()})


def copy_a_tensor(job):
    return job.choices.choice([copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])(job.state())


def cast_and_back(job):
    job.model.double().float()


def in_two_threads(job):
    def evaluate(model, x):
        with torch.no_grad():
            return model(x)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        return list(threads.map(evaluate, [job.model, job.other.model], [job.batch(), job.batch()]))


ACTIONS = [
    *[step] * 4,
    two_forward_passes,
    evaluation_between_the_passes,
    weight_decay_in_the_loss,
    gradient_penalty,
    backward_inside_a_hook,
    under_autocast,
    another_method,
    through_both_models,
    update_by_hand,
    keep_outputs,
    *[keep_an_alias, write_through_an_alias, keep_an_array, use_the_array] * 2,
    keep_state_dicts,
    drop_what_is_kept,
    log_through_arrays,
    save_and_resume,
    save_with_safetensors,
    copy_a_tensor,
    cast_and_back,
    in_two_threads,
]
