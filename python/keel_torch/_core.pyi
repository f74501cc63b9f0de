from collections.abc import Callable, Mapping, Sequence
import enum


class DynamicScale:
    """
    Lowers the scale when gradients overflow, and raises it after `window` updates.
    """

    def __init__(self, initial: float = 65536.0, window: int = 2000, hysteresis: int = 1, floor: float = 1.0, cap: float = 1.8446744073709552e+19, growth: float = 2.0, backoff: float = 0.5) -> None: ...

    @property
    def initial(self) -> float: ...

    @property
    def window(self) -> int: ...

    @property
    def hysteresis(self) -> int: ...

    @property
    def floor(self) -> float: ...

    @property
    def cap(self) -> float: ...

    @property
    def growth(self) -> float: ...

    @property
    def backoff(self) -> float: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class HeadroomScale:
    """Sets the scale from the largest gradient that it measures."""

    def __init__(self, initial: float = 65536.0, headroom: float = 16.0, window: int = 2000, floor: float = 0.00390625, cap: float = 4294967296.0) -> None: ...

    @property
    def initial(self) -> float: ...

    @property
    def headroom(self) -> float: ...

    @property
    def window(self) -> int: ...

    @property
    def floor(self) -> float: ...

    @property
    def cap(self) -> float: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class SpikeGuard:
    """Skips a step whose loss or norm is far above its recent level."""

    def __init__(self, deviations: float = 7.0, loss_factor: float = 1.3, norm_factor: float = 5.0, window: int = 32, warmup: int = 16, adopt_after: int = 5, loss_size: float = 0.0) -> None: ...

    @property
    def deviations(self) -> float: ...

    @property
    def loss_factor(self) -> float: ...

    @property
    def norm_factor(self) -> float: ...

    @property
    def window(self) -> int: ...

    @property
    def warmup(self) -> int: ...

    @property
    def adopt_after(self) -> int: ...

    @property
    def loss_size(self) -> float: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class DivergenceGuard:
    """Reports a loss that has stayed well above its best level."""

    def __init__(self, rise: float = 0.15, deviations: float = 2.5, patience: int = 8, window: int = 16, adopt_after: int = 200, loss_size: float = 0.0) -> None: ...

    @property
    def rise(self) -> float: ...

    @property
    def deviations(self) -> float: ...

    @property
    def patience(self) -> int: ...

    @property
    def window(self) -> int: ...

    @property
    def adopt_after(self) -> int: ...

    @property
    def loss_size(self) -> float: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class Rollback:
    """Goes back to a snapshot from before the trouble, at a lower rate."""

    def __init__(self, every: int = 50, keep: int = 2, budget: int = 3, lr_factor: float = 0.5, skips: int = 20) -> None: ...

    @property
    def every(self) -> int: ...

    @property
    def keep(self) -> int: ...

    @property
    def budget(self) -> int: ...

    @property
    def lr_factor(self) -> float: ...

    @property
    def skips(self) -> int: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class ZClip:
    """Clips a gradient norm that stands out from its own history."""

    def __init__(self, threshold: float = 2.5, smoothing: float = 0.97, warmup: int = 25) -> None: ...

    @property
    def threshold(self) -> float: ...

    @property
    def smoothing(self) -> float: ...

    @property
    def warmup(self) -> int: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class WeightAverage:
    """Keeps an exponential average of the weights, in fp32."""

    def __init__(self, decay: float = 0.999) -> None: ...

    @property
    def decay(self) -> float: ...

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class DType(enum.Enum):
    f32 = 0

    f16 = 1

    bf16 = 2

class StateKind(enum.Enum):
    fp32 = 0

    remainder = 1

    stochastic = 2

    int8 = 3

    stochastic_int8 = 4

class RuleKind(enum.Enum):
    adamw = 0

    adam = 1

    sgd = 2

    lion = 3

    unscale = 4

    lamb = 5

class Rule:
    def __init__(self, lr: float, kind: RuleKind, beta1: float = 0.0, beta2: float = 0.0, eps: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False, maximize: bool = False, bias_correction: bool = True, grad_averaging: bool = True, always_adapt: bool = False, trust_clip: bool = False) -> None: ...

    def validate(self) -> None: ...

    @property
    def slots(self) -> int: ...

class MuonScale(enum.Enum):
    original = 0

    match_rms_adamw = 1

    spectral = 2

class MuonRule:
    def __init__(self, lr: float, momentum: float, weight_decay: float, nesterov: bool, scale: MuonScale, transposed: bool, split: Sequence[int], iterations: int, polynomial: Sequence[float], eps: float, precision: DType, stacked: bool) -> None: ...

    def validate(self) -> None: ...

    @property
    def slots(self) -> int: ...

class Settings:
    def __init__(self, loss_scale: float | DynamicScale | HeadroomScale | None = None, max_grad_norm: float | None = None, spikes: SpikeGuard | None = None, divergence: DivergenceGuard | None = None, rollback: Rollback | None = None, skip_budget: int = 100, state: StateKind = StateKind.fp32, seed: int = 0, zclip: ZClip | None = None, average: WeightAverage | None = None) -> None: ...

class Tensor:
    def __init__(self, name: str, shape: Sequence[int], group: int) -> None: ...

class Shard:
    def __init__(self, tensor: int, dtype: DType, offset: int, count: int, in_norm: bool, weights: int, state: Sequence[int]) -> None: ...

INT8_BLOCK: int = 32

class Int8Slot:
    def __init__(self, codes: int, scales: int, count: int, slot: int) -> None: ...

    def read(self, bf16_values: int) -> None: ...

    def write(self, fp32_values: int) -> None: ...

class Piece:
    def __init__(self, rank: int, tensor: int, offset: int, count: int) -> None: ...

class Peers:
    def __init__(self, rank: int, world: int, sharded: bool, pieces: Sequence[Piece]) -> None: ...

class Library:
    def __init__(self, has_bf16: bool, product: Callable[[tuple[int, DType, Sequence[int], Sequence[int]], tuple[int, DType, Sequence[int], Sequence[int]], tuple[int, DType, Sequence[int], Sequence[int]], tuple[int, DType, Sequence[int], Sequence[int]], float, float], None], normalise: Callable[[tuple[int, DType, Sequence[int], Sequence[int]], tuple[int, DType, Sequence[int], Sequence[int]], float], None], scale: Callable[[tuple[int, DType, Sequence[int], Sequence[int]], tuple[int, DType, Sequence[int], Sequence[int]], float], None], add: Callable[[tuple[int, DType, Sequence[int], Sequence[int]], float], None], all_reduce: Callable[[int, int], None], all_to_all: Callable[[int, int, int], None], broadcast: Callable[[int, int, int], None]) -> None: ...

class Kernels:
    def run_on(self, place: int) -> None: ...

def kernels() -> Kernels:
    """The CPU's kernels."""

def prefer_huge_pages(address: int, bytes: int) -> None: ...

RECORD_BYTES: int = 1008

class Result:
    def fields(self, probe: str) -> dict: ...

class Step:
    def __init__(self, kernels: Kernels, allocate: Callable[[int], int], settings: Settings, rules: Sequence[Rule | MuonRule], tensors: Sequence[Tensor], shards: Sequence[Shard], rank: int, world: int, peers: Peers, library: Library) -> None: ...

    def set_rule(self, group: int, rule: Rule | MuonRule) -> None: ...

    def move_weights(self, addresses: Sequence[int | None]) -> None: ...

    def measure(self, grads: Sequence[int | None], loss: int = 0, watched: int = 0) -> None: ...

    def finish(self) -> tuple[bool, int]: ...

    def result(self) -> tuple[Result, int]: ...

    def clear_error(self) -> None: ...

    def continue_from(self, earlier: Step) -> None: ...

    def counters(self) -> dict[str, str]: ...

    def load(self, counters: Mapping[str, str]) -> list[str]: ...

    def load_scale(self, counters: Mapping[str, str]) -> None: ...

    def describe(self) -> str: ...

    def loss_scale_address(self) -> int: ...

    def steps_address(self) -> int: ...

    def rate_address(self, group: int) -> int: ...

    def own_record_address(self) -> int: ...

    def all_records_address(self) -> int: ...

class CodeKind(enum.Enum):
    e4m3 = 0

    e5m2 = 1

    e2m1 = 2

class ScalingKind(enum.Enum):
    tensor = 0

    delayed = 1

    row = 2

    block = 3

    mxfp8 = 4

    nvfp4 = 5

class ScaleLayout(enum.Enum):
    cublaslt = 1

    row_major = 0

class MxRounding(enum.Enum):
    up = 0

    floor = 1

class Recipe:
    def __init__(self, code: CodeKind, scaling: ScalingKind, layout: ScaleLayout, rounding: MxRounding = MxRounding.up) -> None: ...

class Coded:
    def __init__(self, codes: int, scales: int, tensor_scale: int, history_counts: int = 0) -> None: ...

class Values:
    def __init__(self, address: int, dtype: DType, rows: int, cols: int) -> None: ...

def scale_grid(scaling: ScalingKind, layout: ScaleLayout, rows: int, cols: int) -> tuple[int, int]: ...

TENSOR_SCALE_BYTES: int = 32

INVERSE_OFFSET: int = 16

COUNTS_BYTES: int = 40

HISTORY_COUNTS_OFFSET: int = 32

HISTORY_LAST_OFFSET: int = 72

def read_counts(host_address: int) -> tuple: ...

def history_state(code: CodeKind, length: int, margin: int, amaxes: Sequence[float] | None = None) -> bytes: ...

class Casts:
    def quantize(self, place: int, recipe: Recipe, to: Coded, transposed: Coded | None, values: Values, counts: int = 0, seed: int | None = None) -> None: ...

    def dequantize(self, place: int, recipe: Recipe, to: Values, coded: Coded) -> None: ...

    def advance(self, place: int, code: CodeKind, state: int, amaxes: int, length: int, margin: int) -> None: ...

def casts() -> Casts:
    """The CPU's casts."""
