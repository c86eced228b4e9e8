"""What a trace learns beside the allocations."""

from dataclasses import dataclass, field


@dataclass
class Facts:
    total_params: int = 0
    trainable_params: int = 0
    stack: str = ""
    """The list of layers that holds the most parameters, such as `model.layers`."""
    layers: int = 0
    vocab_size: int | None = None
    model_bytes: int = 0
    largest_tensor_bytes: int = 0
    attention: str | None = None
    """The kernel that ran, such as `sdpa flash` or `eager`."""
    batch_size: int = 0
    """Of a user's own step, whose entry file may choose it."""
    device_map: dict[str, int] | None = None
    """The card of each block, where the model is spread over several."""
    hub_kernel_modules: list[str] = field(default_factory=list)
    """The layers that a real load would replace with kernels from the Hub, with * for an index."""

    quantizes: bool = False
    """bitsandbytes holds the weights."""
    state_space: bool = False
    """The model has state-space or linear-attention layers."""
    folded_scan: bool = False
    """A loop over tokens or chunks ran only a few of its iterations."""
    chunks: bool = False
    """Some work is cut into pieces by length, so sizes do not follow the length smoothly."""
    routes: bool = False
    """A router chose among experts."""
    reads_routing: bool = False
    """Sizes depend on that choice."""
    reads_data: bool = False
    """The code read a value that a trace lacks."""
    unmeasured: bool = False
    """A kernel is modelled from its source alone."""
    whole_process: bool = False
    """The tape is the history of a user's command, whose peaks include its load."""

    @property
    def loaded_with_device_map(self) -> bool:
        """Such a load sends one tensor at a time to the card, and never holds the whole model on the host."""
        return self.quantizes or self.device_map is not None
