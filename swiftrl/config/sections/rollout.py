"""The `rollout.*`, `environment.*` and `rewards.*` keys: how responses are sampled and scored."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from swiftrl.config.section import Section, Size


class VllmSettings(Section):
    mode: Literal["colocate", "server"] = "colocate"
    """An engine inside each training process, or a server on other GPUs."""
    gpu_memory_utilization: float = Field(0.5, gt=0, le=1)
    """colocate: the share of each GPU that vLLM takes while awake."""
    tensor_parallel_size: PositiveInt = 1
    """colocate: GPUs an engine."""
    sleep: bool = True
    """colocate: free the engine's memory during the update."""
    engine_args: dict[str, Any] = Field(default={})
    """colocate: further arguments of vllm.LLM, e.g. {enforce_eager: true}."""
    url: str = "http://127.0.0.1:8000"
    """server: where it listens."""
    timeout: PositiveFloat = 1800
    """server: seconds to wait for a reply."""


class RolloutSettings(Section):
    engine: Literal["builtin", "vllm"] = "builtin"
    """What samples the responses."""
    group_size: Size = 8
    """Responses a prompt; the default for ppo is 1."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of every log-prob in the loss."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: NonNegativeInt = 0
    """Sample from this many likeliest tokens; 0: all."""
    replay_mask: Literal["auto"] | bool = "auto"
    """Normalise the ratio over the tokens that could be drawn; auto: where sampling truncates and the engine can."""
    max_new_tokens: Size = 512
    """Sampled tokens a response, over all its turns. One that reaches this is truncated."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The token that completes one of these strings ends the turn, as a stop token does."""
    ignore_eos: bool = False
    """Sample on past stop tokens, for benchmarks."""
    staleness: NonNegativeInt = 0
    """Step n is sampled by the weights after step n - 1 - staleness, so rewards and a server overlap the update."""
    max_rows: Literal["auto"] | PositiveInt = "auto"
    """builtin: responses decoded together; auto: from the free memory."""
    cuda_graphs: bool = True
    """builtin: on a GPU, replay each decoding step as one launch, where the model allows it."""
    vllm: VllmSettings = VllmSettings()


class EnvironmentSettings(Section):
    tools: list[str] = Field(default=[])
    """calculator, zoom, file.py:func or module:func."""
    factory: str | dict[str, str] | None = None
    """file.py:Class, as TRL's environment_factory; or a map, chosen by the row's `environment` column."""
    interaction: str | None = None
    """file.py:func(messages, **columns), which answers a turn with no call; None ends the episode."""
    max_turns: PositiveInt = 8
    """Assistant turns an episode."""
    max_observation_tokens: PositiveInt = 2048
    """Of one observation, images included. A longer one is replaced by a message."""
    timeout: PositiveFloat = 60
    """Seconds for one call."""
    concurrency: PositiveInt = 16
    """Calls in flight on a process."""

    @property
    def is_set(self) -> bool:
        return bool(self.tools or self.factory or self.interaction)


class RewardSettings(Section):
    weight: float = 1.0
    """0 only logs it."""
    fn: str | None = None
    """A built-in or registered name, file.py:func or module:func; null: the reward's own name."""
    model: str | None = None
    """Score with this reward model instead of a function."""
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for the function."""
    timeout: float | None = Field(600, gt=0, le=2**33)
    """Seconds a call may take; null: no limit."""
    retries: NonNegativeInt = 0
    """Further tries after a call fails."""
    concurrency: PositiveInt | None = None
    """Calls in flight at once, a group each; null: the function's own default."""
    on_error: Literal["raise", "skip_group"] = "raise"
    """After the last try: stop the run, or count the group and leave it out."""
