"""The experts themselves: stacked MLPs, or any module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nemo_distloss._autograd import autocast_dtype
from nemo_distloss._checks import check_choice, check_count, check_shape
from nemo_distloss.distributed.groups import Group, rank_in, resolve, size_of
from nemo_distloss.moe.dispatch import Dispatcher, Work
from nemo_distloss.moe.grouped import grouped
from nemo_distloss.moe.looped import looped
from nemo_distloss.moe.permutation import combine, spread
from nemo_distloss.vocab.head.schedules import GradientSink


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Each expert is drawn whole, on the CPU, from a seed of its own, so the layout does not matter."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []  # for a module that names its device
    with torch.random.fork_rng(devices=gpus), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def _draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


class LocalExperts(nn.Module, ABC):
    """This rank's experts, whose indices are ``local``. They hold a dispatcher, which brings them their work."""

    def __init__(self, num_experts: int, ep_group: Group, tp_group: Group) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.ep_group = resolve(ep_group, "ep")
        self.tp_group = resolve(tp_group, "expert_tp")
        self.dispatcher = Dispatcher(num_experts, self.ep_group, self.tp_group)
        self.local = self.dispatcher.local

    @abstractmethod
    def _run(self, work: Work) -> Tensor: ...

    def forward(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        work, route = self.dispatcher.dispatch(tokens, experts, weights)
        return self.dispatcher.collect(self._run(work), route)


class Experts(LocalExperts):
    """MLP experts without biases, as stacked weights.

    ``fc1`` is ``[local experts, local FFN width, hidden]``, with twice the rows for SwiGLU, the gate's first.
    ``fc2`` is ``[local experts, hidden, local FFN width]``. Their gradients cover the tokens of all ranks of
    both groups, and must not be reduced over them.

    Args:
        activation: ``"swiglu"`` or ``"gelu"``.
        ep_group: The ranks over which the experts are dealt out.
        tp_group: The ranks over which each expert's FFN width is split; ``"auto"`` is Megatron's expert-TP
            group. Each rank passes its own tokens.
        init_methods: Fill one expert's whole ``fc1`` and ``fc2``. The default is ``nn.Linear``'s.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_size: int,
        *,
        activation: str = "swiglu",
        ep_group: Group = "auto",
        tp_group: Group = "auto",
        init_methods: tuple[Callable[[Tensor], object], Callable[[Tensor], object]] | None = None,
    ) -> None:
        super().__init__(num_experts, ep_group, tp_group)
        check_choice("activation", activation, ("swiglu", "gelu"))
        check_count("hidden_size", hidden_size)
        check_count("ffn_size", ffn_size)
        ranks = size_of(self.tp_group)
        self.activation = activation
        #: Gives a trainer's buffer for a weight's gradient, to which a GPU's GEMMs then add.
        self.sink_of: Callable[[Tensor], GradientSink | None] | None = None
        if ffn_size % ranks:
            raise ValueError(f"ffn_size must be a multiple of the {ranks} ranks of tp_group, got {ffn_size}")
        width = ffn_size // ranks
        halves = 2 if activation == "swiglu" else 1
        seed = _draw_seed()
        ours = slice(rank_in(self.tp_group) * width, (rank_in(self.tp_group) + 1) * width)
        self.fc1 = nn.Parameter(torch.empty(len(self.local), halves * width, hidden_size))
        self.fc2 = nn.Parameter(torch.empty(len(self.local), hidden_size, width))
        for slot, expert in enumerate(self.local):
            with _seeded(seed + expert):
                fc1 = torch.empty(halves * ffn_size, hidden_size)
                fc2 = torch.empty(hidden_size, ffn_size)
                for weight, method in zip((fc1, fc2), init_methods or (_like_linear, _like_linear), strict=True):
                    method(weight)
            self.fc1.data[slot] = fc1.view(halves, ffn_size, -1)[:, ours].flatten(0, 1)
            self.fc2.data[slot] = fc2[:, ours]

    def _dtype(self) -> torch.dtype:
        return (self.fc1.dtype != torch.float64 and autocast_dtype(self.fc1.device)) or self.fc1.dtype

    def forward(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        check_shape("hidden", tokens, (len(tokens), self.fc1.shape[2]), self.fc1.device)
        width = self.fc1.shape[1] // (2 if self.activation == "swiglu" else 1)
        check_shape("fc2", self.fc2, (len(self.fc1), tokens.shape[1], width), self.fc1.device)
        check_shape("fc1", self.fc1, (len(self.local), *self.fc1.shape[1:]), self.fc1.device)
        if tokens.dtype != self.fc1.dtype and not autocast_dtype(tokens.device):
            raise TypeError(f"hidden must have the experts' dtype, {self.fc1.dtype}, got {tokens.dtype}")
        return super().forward(tokens.to(self._dtype()), experts, weights)

    def _run(self, work: Work) -> Tensor:
        fc1 = self.fc1.to(work.tokens.dtype)
        fc2 = self.fc2.to(work.tokens.dtype)
        if fc1.is_cpu:
            return looped(work, fc1, fc2)
        sinks = (None, None) if self.sink_of is None else (self.sink_of(fc1), self.sink_of(fc2))
        return grouped(work, fc1, fc2, sinks=sinks)


def _like_linear(weight: Tensor) -> None:
    bound = weight.shape[1] ** -0.5
    weight.uniform_(-bound, bound)


class ModuleExperts(LocalExperts):
    """Experts that are modules of your own, each mapping ``[tokens, hidden]`` to the same shape.

    ``make_expert`` is called once for each expert on this rank, seeded by the expert's index. An expert that
    gets no tokens is still called, with none, so that it gets zero gradients.
    """

    def __init__(self, num_experts: int, make_expert: Callable[[], nn.Module], *, ep_group: Group = "auto") -> None:
        super().__init__(num_experts, ep_group, None)
        self.experts = nn.ModuleList()
        seed = _draw_seed()
        for expert in self.local:
            with _seeded(seed + expert):
                self.experts.append(make_expert())
        if torch.get_default_device().type != "cpu":
            self.to(torch.get_default_device())

    def _run(self, work: Work) -> Tensor:
        counts = work.permutation.counts()
        permutation = work.permutation.trimmed(counts)
        parts = spread(work.tokens, permutation).split(counts)
        results = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        return combine(results * permutation.sort(work.weights)[:, None], permutation).to(results.dtype)
